"""Stochastic rounding, which is right on average however small a change is."""

from random import Random

import torch
from torch import Tensor


def rounded_at_random(x: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round fp32 `x` [n, rows, ...] in place, to values that the narrower `dtype` holds.

    Each goes to one of its two neighbours, and more often to the nearer. The draw follows from
    `seed` alone, so replicas of a model stay equal and a resumed run repeats.
    """
    spacing = round(torch.finfo(dtype).eps / torch.finfo(x.dtype).eps)  # in fp32's last bit
    generator = torch.Generator(x.device).manual_seed(Random(seed).getrandbits(63))
    # A row's number XOR a column's is uniform, and independent for any two elements. Drawing one
    # for each element would take longer than the rest of the update.
    by_row, by_column = (
        torch.randint(spacing, shape, generator=generator, dtype=torch.int32, device=x.device)
        for shape in ((*x.shape[:2], *[1] * (x.ndim - 2)), x.shape[2:])
    )
    x.nan_to_num_(torch.inf, torch.inf, -torch.inf)  # a NaN's bits could carry over to a zero
    x.view(torch.int32).add_(by_row ^ by_column).bitwise_and_(-spacing)
    return x
