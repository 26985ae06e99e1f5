"""CPU versions of the operators that only CUDA has, or that CUDA runs by stricter rules."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [map_tensors(function, item) for item in value]
    return value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _summed_in_fp32(op: Any, *args: Any, **kwargs: Any) -> Any:
    """As a card does it. A CPU is also slow at these in 16 bits."""
    dtypes = {tensor.dtype for tensor in tensors_in(args)}
    if dtypes not in ({torch.float16}, {torch.bfloat16}):
        return op(*args, **kwargs)
    (dtype,) = dtypes
    return map_tensors(lambda t: t.to(dtype), op(*map_tensors(Tensor.float, args), **kwargs))


def _in_one_dtype(op: Any, *args: Any) -> Any:
    """The CPU's norms take fp32 weights with 16-bit inputs. CUDA's do not."""
    if len(dtypes := {tensor.dtype for tensor in tensors_in(args)}) > 1:
        raise RuntimeError(f"CUDA's {op} expected one scalar type but found {dtypes}")
    return op(*args)


def _softmax(op: Any, x: Tensor, dim: int, half_to_float: bool) -> Any:
    return op(x.float() if half_to_float else x, dim, False)


def _int_mm(a: Tensor, b: Tensor) -> Any:
    """With cuBLAS's conditions, which the CPU's kernel does not have."""
    if len(a) <= 16 or a.shape[1] % 8 or b.shape[1] % 8:
        raise RuntimeError(f"CUDA's _int_mm refuses {tuple(a.shape)} x {tuple(b.shape)}")
    return aten._int_mm(a, b)


def _wide(*tensors: Tensor | None) -> Any:
    return map_tensors(lambda t: t.float().contiguous(), tensors)


def _tokens_first(x: Tensor, dtype: torch.dtype) -> Tensor:
    """In the memory layout that CUDA's attention kernels give."""
    return x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _attention(qkv: Any, bias: Any, causal: bool, scale: float | None) -> tuple[Tensor, Tensor]:
    *wide, bias = _wide(*qkv, bias)
    out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(
        *wide, 0.0, causal, attn_mask=bias, scale=scale
    )
    return _tokens_first(out, qkv[0].dtype), logsumexp.contiguous()


def _attention_backward(saved: Any, bias: Any, causal: bool, scale: float | None) -> list[Tensor]:
    """`saved` is the output's gradient, q, k, v, the output and its logsumexp."""
    *wide, bias = _wide(*saved, bias)
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *wide, 0.0, causal, attn_mask=bias, scale=scale
    )
    return [_tokens_first(gradient, saved[1].dtype) for gradient in gradients]


def _dropout_state() -> list[Tensor]:
    return [torch.zeros((), dtype=torch.int64) for _ in ("seed", "offset")]


def _with_lengths(a: Any, bias: Any, debug_mask: Tensor | None) -> Any:
    results = _attention((a.query, a.key, a.value), bias, a.is_causal, a.scale)
    return *results, None, None, a.query.shape[2], a.key.shape[2], *_dropout_state(), debug_mask


def _gradients(a: Any, gradient: Tensor, bias: Any) -> list[Tensor]:
    saved = gradient, a.query, a.key, a.value, a.out, a.logsumexp
    return _attention_backward(saved, bias, a.is_causal, a.scale)


# Each takes its operator's arguments as the attributes of one object.
_ATTENTION: dict[str, Callable[[Any], Any]] = {
    "flash_attention": lambda a: _with_lengths(a, None, a.query.new_empty(0)),
    "cudnn_attention": lambda a: _with_lengths(a, a.attn_bias, None),
    "efficient_attention": lambda a: (
        *_attention((a.query, a.key, a.value), a.attn_bias, a.is_causal, a.scale),
        *_dropout_state(),
    ),
    "flash_attention_backward": lambda a: _gradients(a, a.grad_out, None),
    "cudnn_attention_backward": lambda a: _gradients(a, a.grad_out, a.attn_bias),
    "efficient_attention_backward": lambda a: (*_gradients(a, a.grad_out_, a.attn_bias), None),
}
_WRAPPERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm"), _summed_in_fp32),
    **dict.fromkeys(("convolution", "convolution_backward"), _summed_in_fp32),
    **dict.fromkeys(("native_layer_norm", "native_group_norm"), _in_one_dtype),
    **dict.fromkeys(("_softmax", "_log_softmax"), _softmax),
}


def _by_name(op: Any, function: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
    named = {argument.name: argument.default_value for argument in op._schema.arguments}
    return function(SimpleNamespace(**(named | dict(zip(named, args, strict=False)) | kwargs)))


def on_cpu(name: str, op: Any) -> Callable[..., Any]:
    """What computes the operator's CUDA result from CPU tensors."""
    if attention := _ATTENTION.get(name.removeprefix("_scaled_dot_product_")):
        return partial(_by_name, op, attention)
    if name in _WRAPPERS:
        return partial(_WRAPPERS[name], op)
    return _int_mm if name == "_int_mm" else op
