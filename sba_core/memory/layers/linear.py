"""Frozen linear layers whose weights are stored in a narrower format than they compute in."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from . import int8
from .function import Frozen, FrozenMap
from .regions import region


@dataclass(frozen=True)
class CastLinear:
    """Cast for each use. Autograd would keep every layer's cast copy until backward."""

    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), self.bias)

    def backward(self, g: Tensor, _: torch.Size) -> Tensor:
        return g @ self.weight.to(g.dtype)


def _forward(x: Tensor, y: Tensor, weight: Tensor, scale: Tensor, bias: Tensor) -> None:
    y.copy_(int8.matmul(x, weight.T) * scale.T + bias)


def _backward(g: Tensor, dx: Tensor, weight: Tensor, scale: Tensor) -> None:
    dx.copy_(int8.matmul(g * scale.T, weight))


class Int8Linear:
    """One byte a weight. Unless the matmul runs on `integers`, one op restores it for each use."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, integers: bool
    ) -> None:
        self._weight, self._scale = region(int8.quantised, integers)(weight)
        self._restoring_scale = self._scale.to(dtype)
        self._bias = weight.new_zeros(len(weight), dtype=dtype) if bias is None else bias
        self._integers = integers

    def forward(self, x: Tensor) -> Tensor:
        if self._integers and len(x) >= int8.FEWEST_ROWS:
            y = x.new_empty(len(x), len(self._weight))
            return int8.in_parts(_forward, x, y, self._weight, self._scale, self._bias)
        return F.linear(x, self._weight * self._restoring_scale, self._bias)

    def backward(self, g: Tensor, shape: torch.Size) -> Tensor:
        if self._integers and len(g) >= int8.FEWEST_ROWS:
            dx = g.new_empty(shape)
            return int8.in_parts(_backward, g.contiguous(), dx, self._weight, self._scale)
        return g @ (self._weight * self._restoring_scale)


def linear(layer: FrozenMap, x: Tensor) -> Tensor:
    return Frozen.apply(layer, x.flatten(0, -2).contiguous()).unflatten(0, x.shape[:-1])
