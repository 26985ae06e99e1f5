"""Decoding a picture as a viewer shows it: upright, in sRGB, on white."""

import io
from pathlib import Path

from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from ..errors import SBAError

_READ = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif"}
SUFFIXES = _READ | {".heic", ".heif", ".jxl"}  # these are named in the report, not passed over
MAX_PIXELS = 120_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "BMP", "TIFF", "GIF")  # never EPS, which runs a program


def decode(path: Path) -> Image.Image:
    """The picture in RGB, or an `SBAError` that says why not."""
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _as_srgb(ImageOps.exif_transpose(stored))
    except Image.DecompressionBombError:
        raise SBAError(f"larger than {MAX_PIXELS // 10**6} megapixels; shrink it") from None
    except UnidentifiedImageError:
        raise SBAError("not a picture that can be read; save it as PNG or JPEG") from None
    except (OSError, SyntaxError, ValueError, ImageCms.PyCMSError) as error:
        raise SBAError(f"damaged or unreadable ({error})") from error


def _as_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion clips to white
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = image if image.mode in ("RGB", "CMYK", "L") else image.convert("RGBA").convert("RGB")
    if profile:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # Viewers ignore a profile that is for another kind of picture, and editors leave such ones.
        if source.profile.xcolor_space.strip() == {"L": "GRAY"}.get(colours.mode, colours.mode):
            srgb = ImageCms.createProfile("sRGB")
            colours = ImageCms.profileToProfile(colours, source, srgb, outputMode="RGB") or colours
    colours = colours.convert("RGB")
    if alpha is None:
        return colours
    return Image.composite(colours, Image.new("RGB", image.size, "white"), alpha)
