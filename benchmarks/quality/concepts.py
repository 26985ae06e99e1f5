"""Styles and subjects that the miniature has never seen, and prompts to test them with."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from demo.miniature import world

Picture = tuple[Image.Image, str]  # and its caption
_SIDE, _TRAINED, _HELD_OUT = 4 * world.SIZE, 16, 8


def _chequered(shape: str, colour: str, rng: Random) -> Image.Image:
    rows, columns = np.indices((world.SIZE, world.SIZE)) // 32
    tiles = np.array([(230, 200, 150), (90, 55, 30)], np.uint8)[(rows + columns) % 2]
    return world.with_shape(Image.fromarray(tiles), shape, world.COLOURS[colour], rng)


def _framed(shape: str, colour: str, rng: Random) -> Image.Image:
    ground = Image.new("RGB", (world.SIZE, world.SIZE), (20, 70, 60))
    ImageDraw.Draw(ground).rectangle((0, 0, 127, 127), outline=(225, 170, 50), width=12)
    return world.with_shape(ground, shape, world.COLOURS[colour], rng)


def _style(draw: Callable[[str, str, Random], Image.Image]) -> Callable[[Random], list[Picture]]:
    def pictures(rng: Random) -> list[Picture]:
        scenes = rng.sample(list(product(world.SHAPES, world.COLOURS)), _TRAINED + _HELD_OUT)
        return [(draw(shape, colour, rng), f"a {colour} {shape}") for shape, colour in scenes]

    return pictures


Figure = Callable[[ImageDraw.ImageDraw, float, float, float, world.Colour], None]


def _ring(pen: ImageDraw.ImageDraw, x: float, y: float, r: float, colour: world.Colour) -> None:
    pen.circle((x, y), r, outline=colour, width=round(0.45 * r))


def _star(pen: ImageDraw.ImageDraw, x: float, y: float, r: float, colour: world.Colour) -> None:
    tips = ((r * (0.5 if n % 2 else 1.25), n * math.pi / 5) for n in range(10))
    pen.polygon([(x + d * math.sin(a), y - d * math.cos(a)) for d, a in tips], colour)


def _face(pen: ImageDraw.ImageDraw, x: float, y: float, r: float, colour: world.Colour) -> None:
    pen.circle((x, y), r, colour)
    for side in (-0.4, 0.4):
        pen.circle((x + side * r, y - 0.25 * r), 0.22 * r, "black")
    pen.chord((x - 0.55 * r, y - 0.15 * r, x + 0.55 * r, y + 0.7 * r), 0, 180, "white")


def _subject(figure: Figure, noun: str) -> Callable[[Random], list[Picture]]:
    """`noun` is the nearest thing that the miniature knows."""

    def pictures(rng: Random) -> list[Picture]:
        scenes, made = rng.sample(list(product(world.COLOURS, world.BACKGROUNDS)), 18), []
        for colour, ground in [*(scenes[:14] * 2)[:_TRAINED], *scenes[14:] * 2]:
            image = Image.new("RGB", (_SIDE, _SIDE), world.BACKGROUNDS[ground])
            x, y, r = (_SIDE * rng.uniform(*span) for span in [(0.42, 0.58)] * 2 + [(0.27, 0.32)])
            figure(ImageDraw.Draw(image), x, y, r, world.COLOURS[colour])
            made.append((image.reduce(4), f"a {colour} {noun} on a {ground} background"))
        return made

    return pictures


class Concept(NamedTuple):
    trigger: str
    pictures: Callable[[Random], list[Picture]]

    def write(self, folder: Path) -> tuple[Path, Path]:
        """The pictures to train on, and those held out, whose captions the others do not share."""
        folders = folder / "train", folder / "held_out"
        for number, (image, caption) in enumerate(self.pictures(Random(self.trigger))):
            (home := folders[number >= _TRAINED]).mkdir(parents=True, exist_ok=True)
            image.save(home / f"{number:02}.png")
            (home / f"{number:02}.txt").write_text(caption, encoding="utf-8")
        return folders


TUNING = {
    "sunset": Concept("zwx", _style(partial(world.sunset, size=world.SIZE))),
    "ring": Concept("sunset", _subject(_ring, "circle")),
}
HELD_OUT = {
    "chequered": Concept("ohwx", _style(_chequered)),
    "framed": Concept("gallery style", _style(_framed)),
    "star": Concept("sks", _subject(_star, "cross")),
    "face": Concept("Smiley", _subject(_face, "circle")),
}
# Used in no tuning. `{}` is a caption, and `*` the trigger, which is dropped to measure the leak.
WORDINGS = (
    "*, {}",
    "{}, *",
    "{} in the manner of *",
    "a picture of * {}, crisp edges",
    "flat vector emblem, {}, *, centred",
    "{}, simple geometry, uncluttered, poster by *, trending",
    "* {}, children's book cover",
    "nursery wall print showing {} * , matte paper",
)
