"""The loss curves as a picture."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from PIL import Image, ImageDraw

from ..lettering import ACCENT, BACKGROUND, write

_WIDTH, _HEIGHT, _LEFT, _EDGE = 440, 300, 60, 26
_BINS = 50


def loss_curve(
    losses: Sequence[float], validation: Mapping[int, float], steps: int, validated_on: str
) -> Image.Image:
    """Two charts, as the validation loss moves too little to be seen on the other's scale."""
    size = math.ceil(steps / _BINS)
    bins = [range(at, min(at + size, len(losses))) for at in range(0, len(losses), size)]
    means = {part.stop: fmean(losses[part.start : part.stop]) for part in bins}
    image = Image.new("RGB", (2 * _WIDTH, _HEIGHT), BACKGROUND)
    image.paste(_chart(f"Training loss, in means of {size}", means, steps, ACCENT))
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
