"""Text on the sheets and charts."""

import textwrap
from contextlib import suppress
from functools import cache
from typing import Any

from PIL import Image, ImageDraw, ImageFont

BACKGROUND, INK, ACCENT = "#222", "#eee", "#8bf"
LINE = 15  # pixels from one line to the next
LETTER = 6.2  # pixels that a letter takes, on average
# Windows', macOS's and Linux's, for the scripts that Pillow's own font lacks.
_FONTS = ("msyh.ttc", "Arial Unicode.ttf", "NotoSansCJK-Regular.ttc", "DejaVuSans.ttf")


@cache
def _font() -> Any:
    for name in _FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, 11)
    return ImageFont.load_default(11)


def write(
    image: Image.Image,
    at: tuple[float, float],
    text: str,
    colour: str = INK,
    width: int = 10_000,
    lines: int = 1,
    anchor: str = "la",
) -> None:
    """Wrapped to about `width` pixels, and cut short after so many lines."""
    pen, letters = ImageDraw.Draw(image), max(8, round(width / LETTER))
    wrapped = textwrap.wrap(text[:1000], letters, max_lines=lines, placeholder=" ...")
    for row, line in enumerate(wrapped):
        pen.text((at[0], at[1] + row * LINE), line, colour, _font(), anchor)
