"""Replacing each CUDA kernel in torch's dispatcher by the CPU's kernel, on the same bytes."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .card import Card
from .cuda_only import map_tensors, on_cpu, tensors_in

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda", 0)
# These launch nothing, so torch's own CUDA versions stay.
_NATIVE = {
    *("empty", "empty_strided", "resize_", "set_", "view", "as_strided", "_reshape_alias"),
    *("unfold", "view_as_real", "view_as_complex", "record_stream", "is_set_to"),
    *("_fused_sdp_choice", "_efficientzerotensor", "is_pinned", "_pin_memory"),
}
# The host has to wait for these, to learn a value or a size.
_WAITING = {
    *("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim"),
    *("unique_consecutive", "repeat_interleave", "bincount", "_linalg_eigh", "_linalg_svd"),
}
_INDEXING = {"index", "_index_put_impl_", "index_put_"}
_keep_alive: list[object] = []  # what C code calls back into


def _alias(card: Card, tensor: Tensor) -> Tensor:
    """The same bytes, as a CPU tensor that does not keep them alive."""
    shape, strides, dtype = tensor.shape, tensor.stride(), tensor.dtype
    if card.hollow:
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(shape, dtype=dtype, device=_CPU)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    address = tensor.data_ptr()
    storage = torch._C._construct_storage_from_data_pointer(address, _CPU, span * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides)


def _cpu_generator(generator: torch.Generator | None) -> torch.Generator:
    """It gives other numbers than the CPU's for the same seed, as a card does."""
    generator = generator or torch.cuda.default_generators[0]
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    generator.set_offset((offset := generator.get_offset()) + 4)
    return torch.Generator().manual_seed(hash((generator.initial_seed(), offset)) % 2**63)


class _Kernel:
    """Stands in for one operator's CUDA kernel."""

    def __init__(self, card: Card, name: str, op: Any) -> None:
        self._card, self._alias = card, partial(_alias, card)
        self._base, self._compute = name.partition(".")[0], on_cpu(name, op)
        self._real = torch.library.get_kernel(op, "CUDA")
        arguments = op._schema.arguments
        self._names = [argument.name for argument in arguments]
        self._written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self._results = len(op._schema.returns)

    def __call__(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._names, args, strict=False)) | kwargs
        if on_host := [t for t in tensors_in(list(given.values())) if not t.is_cuda]:
            self._check_devices(on_host, keys, args, kwargs)
        masked = self._base in _INDEXING and any(i.dtype == torch.bool for i in tensors_in(args[1]))
        if masked or self._base in _WAITING:
            self._card.wait(self._base)

        aliases = {name: map_tensors(self._alias, value) for name, value in given.items()}
        if "generator" in self._names:
            aliases["generator"] = _cpu_generator(given.get("generator"))
        if "device" in aliases:
            aliases["device"] = "meta" if self._card.hollow else _CPU
        outs = (name for name in self._written if isinstance(kwargs.get(name), Tensor))
        unsized = {name: aliases[name].new_empty(0) for name in outs if not given[name].numel()}
        positional = [aliases.pop(name) for name in self._names[: len(args)]]
        run = partial(self._compute, *positional, **(aliases | unsized))
        return self._in_place(run, given, unsized) if self._written else self._into_new(run)

    def _check_devices(self, on_host: list[Tensor], keys: Any, args: Any, kwargs: Any) -> None:
        """Ask torch's real kernel if it takes these CPU tensors. What it launches does nothing."""
        if self._base in _INDEXING and args[0].is_cuda:
            self._card.wait("an index on the CPU")
            return
        if self._base.startswith("convolution"):
            raise RuntimeError("Expected all tensors to be on the same device (convolution)")
        launches, waits = self._card.launches, self._card.waits
        try:
            self._real.call_boxed(keys, *args, **kwargs)
        except RuntimeError as error:
            if any(tensor.ndim for tensor in on_host) or "device" in str(error):
                raise
        finally:
            self._card.launches, self._card.waits = launches, waits

    def _in_place(
        self, run: Callable[[], Any], given: dict[str, Any], unsized: dict[str, Tensor]
    ) -> Any:
        """`unsized` takes the place of the `out` arguments that the operator has to resize."""
        if unsized:
            run()  # to learn the sizes
        self._card.launch(run)
        for name, result in unsized.items():
            target = self._alias(given[name].resize_(result.shape))
            self._card.launch(partial(target.copy_, result))
        results = tuple(given[name] for name in self._written[: self._results])
        return results[0] if len(results) == 1 else results or None

    def _into_new(self, run: Callable[[], Any]) -> Any:
        targets = []

        def to_card(result: Tensor) -> Tensor:
            on_card = torch.empty_like(result, device=_CUDA)
            targets.append(self._alias(on_card).copy_(result))
            return on_card

        def replay() -> None:
            for target, result in zip(targets, tensors_in(run()), strict=True):
                target.copy_(result)

        results = map_tensors(to_card, run())
        if self._card.capturing:
            self._card.launch(replay)
        return tuple(results) if self._results > 1 else results


def _copy(card: Card, _: Any, to: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    source = torch.as_tensor(source)
    if to.is_cuda != source.is_cuda and to.numel() and not non_blocking:
        card.wait("a copy between host and card")
    card.launch(partial(Tensor.copy_, _alias(card, to), _alias(card, source)))
    return to


@torch.no_grad()
def _replay(card: Card, graph: int) -> None:
    for work in card.graphs[graph]:
        work()


def replace_kernels(card: Card) -> None:
    library = torch.library.Library("aten", "IMPL")
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}
    for name in sorted(names | {"convolution", "convolution_backward"}):
        base, _, overload = name.partition(".")
        if base not in _NATIVE:
            op = getattr(getattr(torch.ops.aten, base), overload or "default")
            library.impl(op, _Kernel(card, name, op), "CUDA", with_keyset=True, allow_override=True)
    library.impl("copy_", partial(_copy, card), "CUDA", with_keyset=True)

    on_replay = ctypes.CFUNCTYPE(None, ctypes.c_size_t)(partial(_replay, card))
    address = ctypes.cast(on_replay, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(card.runtime, "on_replay").value = address
    _keep_alive.extend([library, on_replay])
