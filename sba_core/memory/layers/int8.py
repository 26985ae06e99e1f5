"""Matmuls on 8-bit integers, with one scale for each output and one for each token."""

from collections.abc import Callable

import torch
from torch import Tensor

from .regions import region

FEWEST_ROWS = 17  # that CUDA's integer matmul takes
_PART_BYTES = 2**25  # malloc maps anything larger afresh, page by page


def has_fast_integers(device: torch.device) -> bool:
    """Without these instructions, torch's integer matmul is missing or is a plain loop."""
    if device.type == "cuda":
        return torch.version.cuda is not None and torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_vnni_supported()


def quantised(x: Tensor, axes: int = 1) -> tuple[Tensor, Tensor]:
    """`x` as int8 [rows, columns], and the scales [rows, 1]. Its last `axes` axes make a row."""
    x = x.float()
    scale = x.abs().amax(tuple(range(-axes, 0)), keepdim=True).clamp(min=1e-30) / 127
    small = (x * scale.reciprocal()).round().to(torch.int8)
    return small.flatten(-axes).flatten(0, -2), scale.reshape(-1, 1)


def matmul(x: Tensor, weight: Tensor, axes: int = 1) -> Tensor:
    """`x @ weight` in fp32, for an int8 `weight`. Slower than 16 bits unless it is compiled."""
    small, scale = quantised(x, axes)
    return torch._int_mm(small, weight) * scale


def in_parts(kernel: Callable[..., None], x: Tensor, out: Tensor, *rest: Tensor) -> Tensor:
    """Fill `out` by a compiled `kernel(x, out, *rest)`, a bounded run of rows at a time."""
    scratch = x.numel() + 4 * out.numel()  # in int8 and int32
    parts = min(-(-scratch // _PART_BYTES), len(x) // FEWEST_ROWS or 1)
    runs = (
        zip(x.tensor_split(parts), out.tensor_split(parts), strict=True)
        if parts > 1
        else [(x, out)]
    )
    for rows, filled in runs:
        region(kernel, True)(rows.detach(), filled.detach(), *rest)
    return out
