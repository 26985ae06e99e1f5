"""The loss curves: thinned, smoothed, and as a picture."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from PIL import Image, ImageDraw

from ..lettering import ACCENT, BACKGROUND, write

_WIDTH, _HEIGHT, _LEFT, _EDGE = 440, 300, 60, 26
_BINS = 50
_SMOOTHING = 0.06  # the share of a curve, to each side, that a point is averaged over


def binned(losses: Sequence[float], bins: int) -> dict[int, float]:
    """The means of at most `bins` stretches, by the step at which each ends."""
    size = math.ceil(len(losses) / bins) or 1
    starts = range(0, len(losses), size)
    return {min(at + size, len(losses)): fmean(losses[at : at + size]) for at in starts}


def smoothed(means: Mapping[int, float]) -> dict[int, float]:
    values, reach = list(means.values()), math.ceil(len(means) * _SMOOTHING)
    for _ in range(2):  # after one pass, an outlier would still be a step up and a step down
        values = [fmean(values[max(at - reach, 0) : at + reach + 1]) for at in range(len(values))]
    return dict(zip(means, values, strict=True))


def loss_curve(
    losses: Sequence[float], validation: Mapping[int, float], steps: int, validated_on: str
) -> Image.Image:
    """Two charts, as the validation loss moves too little to be seen on the other's scale."""
    means = binned(losses, _BINS)
    image = Image.new("RGB", (2 * _WIDTH, _HEIGHT), BACKGROUND)
    image.paste(_chart(f"Training loss, in means of {min(means, default=1)}", means, steps, ACCENT))
    image.paste(_chart(f"Loss on {validated_on}", validation, steps, "#fb6"), (_WIDTH, 0))
    return image


def _chart(title: str, values: Mapping[int, float], steps: int, colour: str) -> Image.Image:
    image = Image.new("RGB", (_WIDTH, _HEIGHT), BACKGROUND)
    pen, right, bottom = ImageDraw.Draw(image), _WIDTH - _EDGE, _HEIGHT - _EDGE
    values = {step: value for step, value in values.items() if math.isfinite(value)}
    low, high = min(values.values(), default=0), max(values.values(), default=1)
    span = high - low or 1e-3
    write(image, (_LEFT, 5), title, colour)
    for share in (0, 0.25, 0.5, 0.75, 1):
        y = bottom - share * (bottom - _EDGE)
        pen.line([(_LEFT, y), (right, y)], "#444")
        write(image, (_LEFT - 6, y), f"{low + share * span:.4f}", anchor="rm")
    for step in {0, steps // 2, steps}:
        write(image, (_LEFT + step / steps * (right - _LEFT), bottom + 6), str(step), anchor="ma")
    points = [
        (_LEFT + step / steps * (right - _LEFT), bottom - (value - low) / span * (bottom - _EDGE))
        for step, value in values.items()
    ]
    pen.line(points, colour, 2)
    for point in points:
        pen.circle(point, 2, colour)
    return image
