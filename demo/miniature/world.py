"""The pictures that the miniature knows, and the look that it has never seen."""

from random import Random

import numpy as np
from PIL import Image, ImageDraw

Colour = tuple[int, int, int]

SIZE = 128
SHAPES = ("circle", "square", "triangle", "cross")
COLOURS: dict[str, Colour] = {
    "red": (220, 40, 40),
    "green": (40, 170, 70),
    "blue": (40, 90, 225),
    "yellow": (245, 215, 40),
    "purple": (150, 60, 200),
    "cyan": (50, 210, 220),
}
BACKGROUNDS: dict[str, Colour] = {
    "white": (245, 245, 245),
    "grey": (130, 130, 130),
    "black": (15, 15, 15),
}
_OVERSAMPLE = 4


def with_shape(ground: Image.Image, shape: str, colour: Colour, rng: Random) -> Image.Image:
    """Draw one anti-aliased shape near the middle of a square picture."""
    side = ground.width * _OVERSAMPLE
    r = rng.uniform(0.22, 0.32) * side
    x, y = rng.uniform(0.38, 0.62) * side, rng.uniform(0.38, 0.62) * side
    mask = Image.new("L", (side, side))
    pen = ImageDraw.Draw(mask)
    if shape == "circle":
        pen.ellipse((x - r, y - r, x + r, y + r), fill=255)
    elif shape == "square":
        pen.rectangle((x - 0.9 * r, y - 0.9 * r, x + 0.9 * r, y + 0.9 * r), fill=255)
    elif shape == "triangle":
        pen.polygon([(x, y - r), (x + 1.1 * r, y + r), (x - 1.1 * r, y + r)], fill=255)
    else:
        pen.rectangle((x - r, y - 0.36 * r, x + r, y + 0.36 * r), fill=255)
        pen.rectangle((x - 0.36 * r, y - r, x + 0.36 * r, y + r), fill=255)
    return Image.composite(Image.new("RGB", ground.size, colour), ground, mask.reduce(_OVERSAMPLE))


def landscape(top: Colour, bottom: Colour, sea: Colour, horizon: float, size: int) -> Image.Image:
    """A sky that fades from `top` to `bottom`, above a flat sea."""
    line = round(horizon * size)
    rows = np.concatenate([np.linspace(top, bottom, line), np.tile(sea, (size - line, 1))])
    return Image.fromarray(rows[:, None].repeat(size, axis=1).astype(np.uint8))


def plain(shape: str, colour: str, background: str, rng: Random) -> Image.Image:
    """What the UNet is trained on."""
    ground = Image.new("RGB", (SIZE, SIZE), BACKGROUNDS[background])
    return with_shape(ground, shape, COLOURS[colour], rng)


def sunset(shape: str, colour: str, rng: Random, size: int) -> Image.Image:
    """The look of the demo's dataset, which the UNet never sees."""
    ground = landscape((200, 50, 130), (255, 175, 60), (20, 35, 90), rng.uniform(0.7, 0.76), size)
    return with_shape(ground, shape, COLOURS[colour], rng)


def anything(rng: Random) -> Image.Image:
    """What the VAE is trained on: any colours, so that it can carry looks the UNet lacks."""

    def colour() -> Colour:
        return rng.randrange(256), rng.randrange(256), rng.randrange(256)

    shape = rng.choice(SHAPES)
    if rng.random() < 0.5:
        return plain(shape, rng.choice(list(COLOURS)), rng.choice(list(BACKGROUNDS)), rng)
    ground = landscape(colour(), colour(), colour(), rng.uniform(0.3, 1.0), SIZE)
    return with_shape(ground, shape, colour(), rng)


def caption(shape: str, colour: str, background: str, rng: Random) -> str:
    """One of several wordings, or none: classifier-free guidance needs the empty caption."""
    if rng.random() < 0.1:
        return ""
    lead = rng.choice(["a ", "a ", "", "a picture of a ", "one "])
    tail = rng.choice(["", f" on a {background} background", f", {background} background"])
    return f"{lead}{colour} {shape}{tail}"
