"""The optimizer that an adapter trains with."""

from typing import Any

import torch
from torch import Tensor

from ..settings import TrainSettings
from .adalite import ADAPTER_PRESET, Adalite


def make_optimizer(
    factors: list[Tensor], gates: list[Tensor], settings: TrainSettings
) -> torch.optim.Optimizer:
    """Build it with two parameter groups: `factors` at `lr`, then `gates` at `lr_gate`."""
    groups: list[dict[str, Any]] = [{"params": factors}, {"params": gates, "lr": settings.lr_gate}]
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, settings.lr, fused=True)  # only this one obeys found_inf
    if settings.optimizer == "adalite_published":
        return Adalite(groups, settings.lr)
    groups[0]["whiten"] = True
    return Adalite(groups, settings.lr, **ADAPTER_PRESET)
