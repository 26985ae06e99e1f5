"""How the learning rate and the EMA's decay change over a run."""

import math

from ..settings import TrainSettings


def lr_factor(done: int, settings: TrainSettings) -> float:
    """Return what multiplies both rates after `done` steps: a linear warm-up, then the schedule."""
    warmup = round(settings.warmup * settings.steps)
    if done < warmup:
        return (done + 1) / warmup
    left = (settings.steps - done) / (settings.steps - warmup)
    factors = {"constant": 1.0, "linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2}
    return factors[settings.lr_schedule]


def ema_decay(done: int, settings: TrainSettings) -> float:
    """Return the EMA's decay. It starts low, or the untrained weights would linger in it."""
    return min(settings.ema, (1 + done) / (10 + done))
