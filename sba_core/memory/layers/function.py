"""A frozen linear map under autograd. Its gradient needs nothing from the forward pass."""

from typing import Any, Protocol

import torch
from torch import Tensor


class FrozenMap(Protocol):
    def forward(self, x: Tensor) -> Tensor: ...

    def backward(self, g: Tensor, shape: torch.Size) -> Tensor:
        """Return the gradient of the input, which had this shape."""


class Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: FrozenMap, x: Tensor) -> Tensor:
        ctx.layer, ctx.shape = layer, x.shape
        return layer.forward(x.detach())

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[None, Tensor]:
        return None, ctx.layer.backward(g, ctx.shape)
