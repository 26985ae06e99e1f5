"""Attention in bf16 on a CPU, where torch's own runs at a quarter of the speed of its matmuls.

Scores are worked out a tile at a time, in buffers that stay in the cache, and again in backward.
Tensors are [batch, heads, tokens, width].
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_TILE = 2**21  # scores

_Heads = tuple[int, slice]
_Rows = tuple[int, slice, slice]


def _tiles(q: Tensor, k: Tensor) -> Iterator[tuple[_Heads, _Rows, Tensor, Tensor]]:
    """Each tile's place in k and in q, its probabilities, and a spare buffer of their shape."""
    (samples, heads, queries, width), keys = q.shape, k.shape[2]
    rows = min(queries, max(1, _TILE // keys))
    group = min(heads, max(1, _TILE // (rows * keys)))
    buffers = q.new_empty(2, group * rows * keys)
    for b, h, r in product(range(samples), range(0, heads, group), range(0, queries, rows)):
        in_k, in_q = (b, slice(h, h + group)), (b, slice(h, h + group), slice(r, r + rows))
        shape = torch.Size((*q[in_q].shape[:2], keys))
        p, scores = (buffer[: shape.numel()].view(shape) for buffer in buffers)
        scores.baddbmm_(q[in_q], k[in_k].mT, beta=0, alpha=width**-0.5)
        yield in_k, in_q, torch.softmax(scores, -1, out=p), scores


@torch.library.custom_op("sba::attention", mutates_args=())
def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = torch.empty_like(q)  # in q's layout, so that joining the heads copies nothing
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    for in_k, in_q, p, _ in _tiles(q, k):
        out[in_q] = torch.bmm(p, v[in_k])
    return out


@torch.library.custom_op("sba::attention_backward", mutates_args=())
def _gradients(g: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    g, q, k, v = (t.contiguous() for t in (g, q, k, v))
    g_scaled = g * q.shape[-1] ** -0.5
    for in_k, in_q, p, ds in _tiles(q, k):
        torch.bmm(g_scaled[in_q], v[in_k].mT, out=ds)
        torch._softmax_backward_data(ds, p, -1, p.dtype, grad_input=ds)
        dq[in_q] = torch.bmm(ds, k[in_k])
        add = Tensor.add_ if in_q[2].start else Tensor.copy_
        add(dk[in_k], torch.bmm(ds.mT, q[in_q]))
        add(dv[in_k], torch.bmm(p.mT, g[in_q]))
    return dq, dk, dv


attention.register_fake(lambda q, k, v: torch.empty_like(q))
_gradients.register_fake(lambda g, *qkv: tuple(map(torch.empty_like, qkv)))
attention.register_autograd(
    lambda ctx, g: _gradients(g, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class _Tiled(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3:
            unmasked = options.get("attn_mask") is None and not any(options.values())
            if unmasked and all(t.dtype == torch.bfloat16 and t.ndim == 4 for t in args):
                return attention(*args)
        return func(*args, **options)


def tiled_on_cpu(forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run either host's attention layer, with plain attention in it replaced."""
    if not (x.is_cpu and torch.is_grad_enabled()):
        return forward(x, *args, **kwargs)
    with _Tiled():
        return forward(x, *args, **kwargs)
