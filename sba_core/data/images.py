"""Decoding a picture as a viewer shows it: upright and in sRGB."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, BinaryIO

from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError

from ..errors import SBAError
from .buckets import Size, centre_box

_HEIC = {".heic", ".heif", ".hif"}
SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".avif", ".bmp", ".gif"} | _HEIC
SUFFIXES |= {".tif", ".tiff"}
# Pictures all the same, so they are named in the report and not passed over.
UNREAD = {".jxl", ".jp2", ".psd", ".svg", ".tga", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
MAX_PIXELS, MAX_SIDE, MAX_BYTES = 120_000_000, 65_535, 500_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "BMP", "TIFF", "GIF")  # EPS would run a program
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PREMULTIPLIED = {"RGBA": "RGBa", "LA": "La"}


@dataclass(frozen=True)
class Picture:
    colours: Image.Image  # RGB
    alpha: Image.Image | None
    original: Size  # upright, before it was scaled
    orientation: int  # as in EXIF

    def on(self, background: str) -> Image.Image:
        if self.alpha is None:
            return self.colours
        behind = Image.new("RGB", self.colours.size, background)
        return Image.composite(self.colours, behind, self.alpha)


class NoMemoryError(SBAError):
    """Ends the job, since the picture is sound and must not be skipped."""


class _PixelBudget:
    """Makes threads wait while too many pixels are being decoded. Any picture may go alone."""

    def __init__(self, pixels: int) -> None:
        self._most, self._held, self._released = pixels, 0, threading.Condition()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        with self._released:
            self._released.wait_for(lambda: not self._held or self._held + pixels <= self._most)
            self._held += pixels
        try:
            yield
        finally:
            with self._released:
                self._held -= pixels
                self._released.notify_all()


_IN_FLIGHT = _PixelBudget(MAX_PIXELS)


def turned(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation > 4 else size


@cache
def _formats() -> list[str]:
    with suppress(ModuleNotFoundError):  # the heic extra
        import_module("pillow_heif").register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def refusing_truncation() -> Iterator[None]:
    """Refuse cut-off pictures. Other packs tell Pillow, process-wide, to fill them with grey."""
    before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before


def decode(file: BinaryIO, size: Size, crop: bool = True, orientation: int = 0) -> Picture:
    """Decode the picture at `size`, cropped around its centre or else stretched.

    An `orientation` overrules the file's own. An `SBAError` says why it cannot be read.
    """
    try:
        with Image.open(file, formats=_formats()) as stored:
            if stored.width * stored.height > MAX_PIXELS or max(stored.size) > MAX_SIDE:
                raise Image.DecompressionBombError
            with _IN_FLIGHT.holding(stored.width * stored.height):
                return _scaled(stored, size, crop, orientation)
    except MemoryError:
        raise NoMemoryError(
            "There is not enough RAM to decode a picture. Close other programs, and run again."
        ) from None
    except Image.DecompressionBombError:
        limits = f"{MAX_PIXELS // 10**6} megapixels or {MAX_SIDE:,} pixels a side"
        raise SBAError(f"larger than the limit of {limits}; shrink it") from None
    except UnidentifiedImageError:
        file.seek(0)
        raise SBAError(_why_unknown(file.read(12))) from None
    except Exception as error:  # Pillow's decoders share no class of error
        raise SBAError(f"damaged or unreadable ({error})") from error


def _why_unknown(start: bytes) -> str:
    if not start:
        return "an empty file"
    if start[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1") and "HEIF" not in _formats():
        return "a HEIC picture; save it as JPEG, or install pillow-heif with pip and start again"
    return "not a picture that can be read; save it as PNG or JPEG"


def _scaled(stored: Image.Image, size: Size, crop: bool, orientation: int) -> Picture:
    """Scale, turn and convert to sRGB. Scaling is first, so that the rest touch few pixels."""
    whole, drafted = stored.size, None
    if stored.format in ("JPEG", "MPO"):  # these decode at a fraction of their size
        w, h = turned(size, orientation or _orientation(stored))
        drafted = stored.draft(None, (2 * w, 2 * h))
    stored.load()  # which turns a TIFF, and finds a PNG's EXIF
    whole = whole if drafted else stored.size
    extent = drafted[1][2:] if drafted else whole
    orientation = orientation or _orientation(stored)
    size = turned(size, orientation)

    image = _in_8_bits(stored)
    mode, box = image.mode, centre_box(extent, size) if crop else (0, 0, extent[0], extent[1])
    if mode in _PREMULTIPLIED:  # so that no hidden colour bleeds in
        image = image.convert(_PREMULTIPLIED[mode])
    image = image.resize(size, Image.Resampling.LANCZOS, box, reducing_gap=3).convert(mode)
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    alpha = image.getchannel("A") if mode in _PREMULTIPLIED else None
    colours = image.convert(mode.removesuffix("A"))
    if transform := _to_srgb(stored.info.get("icc_profile"), colours.mode):
        colours = transform.apply(colours)
    return Picture(colours.convert("RGB"), alpha, turned(whole, orientation), orientation)


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers show a picture whose EXIF is broken as it is stored
        if (value := image.getexif().get(ExifTags.Base.Orientation)) in _TURNS:
            return int(value)
    return 1


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Convert to L, LA, RGB, RGBA or CMYK."""
    transparent = image.has_transparency_data
    if image.mode.startswith(("I", "F")):  # a plain conversion clips these to white or to black
        scale = 255 if image.mode == "F" else 1 / 257
        grey = image.convert("F").point(lambda value: value * scale + 0.5).convert("L")
        if transparent:
            grey.putalpha(image.convert("RGBA").getchannel("A"))
        return grey
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if transparent:
        mode += "A"
    return image if image.mode == mode else image.convert(mode)


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes | None, mode: str) -> Any:
    """Return a transform to sRGB. Like viewers, skip a broken or wrong profile an editor left."""
    if profile:
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    return None
