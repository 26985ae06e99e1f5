"""The sheets and charts: text on them, and their files."""

import io
import os
import textwrap
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from blake3 import blake3
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from .files import atomic_write, check_writable, exists_already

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
    """Draw text, wrapped to about `width` pixels and cut short after so many lines."""
    pen, letters = ImageDraw.Draw(image), max(8, round(width / LETTER))
    wrapped = textwrap.wrap(text[:1000], letters, max_lines=lines, placeholder=" ...")
    for row, line in enumerate(wrapped):
        pen.text((at[0], at[1] + row * LINE), line, fill=colour, font=_font(), anchor=anchor)


def png(image: Image.Image, **options: Any) -> bytes:
    image.save(data := io.BytesIO(), "PNG", compress_level=1, **options)
    return data.getvalue()


def _signature(image: Image.Image) -> str:
    return str(blake3(image.tobytes()).hexdigest(16))


def _is_own_drawing(path: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as old:
        return "sba_drawing" in old.info and old.info["sba_drawing"] == _signature(old)
    return False


def check_drawing_path(path: Path) -> None:
    """Refuse a path that holds anything but an unedited picture from `save_drawing`."""
    check_writable(path, ending="")
    if os.path.lexists(path) and not _is_own_drawing(path):
        raise exists_already(path)


def save_drawing(image: Image.Image, path: Path) -> None:
    """Write a PNG that can be made again at any time, over nothing but an earlier one."""
    (info := PngImagePlugin.PngInfo()).add_text("sba_drawing", _signature(image))
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        atomic_write(path, png(image, pnginfo=info), durable=False, overwrite=_is_own_drawing(path))
    except FileExistsError:
        raise exists_already(path) from None
