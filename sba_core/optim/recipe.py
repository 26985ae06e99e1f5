"""The optimizer and the learning-rate schedule that an adapter trains with."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..adapter.stacked import UNetAdapter
from ..settings import TrainSettings
from .adalite import ADAPTER_PRESET, Adalite


def make_optimizer(
    adapters: Sequence[UNetAdapter], settings: TrainSettings
) -> torch.optim.Optimizer:
    """Two parameter groups: the projections and banks at `lr`, then the gates at `lr_gate`."""
    gates = [p for a in adapters for p in (a.gate_weight, a.gate_bias)]
    rest = [p for a in adapters for p in (*a.lora_A, *a.lora_B, a.basis_bank)]
    groups: list[dict[str, Any]] = [{"params": rest}, {"params": gates, "lr": settings.lr_gate}]
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, settings.lr, fused=True)  # only this one obeys found_inf
    if settings.optimizer == "adalite_published":
        return Adalite(groups, settings.lr)
    groups[0]["whiten"] = True
    return Adalite(groups, settings.lr, **ADAPTER_PRESET)


def rate_factor(done: int, settings: TrainSettings) -> float:
    """What multiplies both rates after `done` steps: a linear rise, and then the schedule."""
    rising = round(settings.warmup * settings.steps)
    if done < rising:
        return (done + 1) / rising
    left = (settings.steps - done) / (settings.steps - rising)
    factors = {"constant": 1.0, "linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2}
    return factors[settings.lr_schedule]


def average_decay(done: int, settings: TrainSettings) -> float:
    """The moving average's decay. It starts low, or the untrained weights would linger in it."""
    return min(settings.ema, (1 + done) / (10 + done))
