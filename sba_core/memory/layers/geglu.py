"""The feed-forward's GEGLU, `value * gelu(gate)`, keeping only its input for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .regions import region


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    value, gate = x.chunk(2, -1)
    return value, gate.contiguous() if x.is_cpu else gate  # where gelu is then twice as fast


def _gated(x: Tensor) -> Tensor:
    value, gate = _halves(x)
    return F.gelu(gate).mul_(value)


def _gradient(g: Tensor, x: Tensor) -> Tensor:
    value, gate = _halves(x)
    return torch.cat([F.gelu(gate).mul_(g), torch.ops.aten.gelu_backward(g * value, gate)], -1)


class _GEGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, compiled: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.compiled = compiled
        return region(_gated, compiled)(x.flatten(0, -2).detach()).unflatten(0, x.shape[:-1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        rows = (t.flatten(0, -2).detach() for t in (g, x))
        return region(_gradient, ctx.compiled)(*rows).view(x.shape), None


def geglu(module: Any, compiled: bool, x: Tensor) -> Tensor:
    return _GEGLU.apply(module.proj(x), compiled)
