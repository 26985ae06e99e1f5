"""The size that a picture trains at, and the part of it that is kept."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product

STEP = 64
_MAX_ASPECT = 4

Size = tuple[int, int]  # width, height


@cache
def _largest_grids(cells: int) -> list[Size]:
    """List the grids of at most `cells` cells that could not grow by a row and a column."""
    sides = range(1, math.isqrt(_MAX_ASPECT * cells) + 1)
    return [
        (w, h)
        for w, h in product(sides, sides)
        if w * h <= cells < (w + 1) * (h + 1) and max(w, h) <= _MAX_ASPECT * min(w, h)
    ]


@lru_cache(maxsize=4096)
def choose_bucket(original: Size, resolution: int) -> Size:
    """Choose, of the largest sizes in multiples of 64 within the area, the one cropping least."""
    width, height = original
    w, h = min(
        _largest_grids(min(resolution**2, width * height) // STEP**2),
        key=lambda grid: (abs(math.log(grid[0] * height / (grid[1] * width))), -math.prod(grid)),
    )
    return w * STEP, h * STEP


def centre_box(extent: tuple[float, float], shape: Size) -> tuple[float, float, float, float]:
    """Return left, top, right and bottom of the largest centred part that has the shape."""
    width, height = extent
    w, h = min(width, height * shape[0] / shape[1]), min(height, width * shape[1] / shape[0])
    return (width - w) / 2, (height - h) / 2, (width + w) / 2, (height + h) / 2


@dataclass(frozen=True)
class Framing:
    """A picture scaled to cover its bucket, then cropped around its centre."""

    original: Size
    bucket: Size

    @property
    def scale(self) -> float:
        return max(self.bucket[0] / self.original[0], self.bucket[1] / self.original[1])

    @property
    def size_conditioning(self) -> tuple[int, ...]:
        """SDXL's six numbers: original height and width, crop top and left, target size."""
        (width, height), (w, h) = self.original, self.bucket
        top, left = round((height * self.scale - h) / 2), round((width * self.scale - w) / 2)
        return height, width, top, left, h, w

    @property
    def lost(self) -> float:
        """The share of the picture that the crop cuts off."""
        return 1 - math.prod(self.bucket) / (math.prod(self.original) * self.scale**2)
