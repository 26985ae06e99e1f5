"""Formats, orientation, colour, masks and damage."""

import io
import struct
import sys
from random import Random

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps
from support import picture, read, texture

from sba_core import SBAError
from sba_core.data import images
from sba_core.data.report import describe

pillow_heif.register_heif_opener()
# How a camera stores an upright scene, for each EXIF orientation.
T = Image.Transpose
STORED = {2: T.FLIP_LEFT_RIGHT, 3: T.ROTATE_180, 4: T.FLIP_TOP_BOTTOM, 5: T.TRANSPOSE}
STORED |= {6: T.ROTATE_90, 7: T.TRANSVERSE, 8: T.ROTATE_270}
FORMATS = ["png", "jpg", "webp", "avif", "bmp", "tiff", "gif", "heic"]


def crop_of(folder, **settings):
    (example,) = read(folder, **settings).examples
    return example.crop()


def distance(a, b):
    assert a.size == b.size
    return np.abs(np.array(a, float) - np.array(b, float)).mean()


def sideways(image, orientation):
    return image.transpose(STORED[orientation]) if orientation > 1 else image


def save_turned(image, path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    sideways(image, orientation).save(path, exif=exif.tobytes())


@pytest.mark.parametrize("suffix", FORMATS)
def test_each_format_loads_even_under_another_formats_name(tmp_path, suffix):
    texture().save(path := tmp_path / f"a.{suffix.upper()}")
    assert distance(crop_of(tmp_path).pixels, texture()) < 8
    path.rename(tmp_path / "renamed.png")
    assert distance(crop_of(tmp_path).pixels, texture()) < 8


@pytest.mark.parametrize("name", ["a.heic", "a.jpg"])
def test_without_the_heic_extra_the_file_and_the_remedy_are_named(tmp_path, monkeypatch, name):
    texture().save(tmp_path / name, "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setattr(images, "_formats", images._formats.__wrapped__)
    with pytest.raises(SBAError, match=f"{name}: a HEIC picture.*install pillow-heif"):
        read(tmp_path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_upright_before_its_bucket_is_chosen(tmp_path, orientation, suffix):
    save_turned(texture((600, 290)), tmp_path / f"a.{suffix}", orientation)
    (example,) = read(tmp_path, resolution=128).examples
    assert (example.framing.original, example.framing.bucket) == ((600, 290), (128, 64))
    assert distance(example.crop().pixels, ImageOps.fit(texture((600, 290)), (128, 64))) < 3


def corner(size=(192, 128)):
    mask = Image.new("L", size)
    mask.paste(255, (0, 0, size[0] // 3, size[1] // 2))
    return mask


@pytest.mark.parametrize("orientation", range(1, 9))
def test_masks_turn_too(tmp_path, orientation):
    save_turned(texture((192, 128)), tmp_path / "a.jpg", orientation)
    mask = tmp_path / "a-masklabel.png"
    sideways(corner(), orientation).save(mask)  # painted on the stored pixels
    assert distance(crop_of(tmp_path).mask, corner()) == 0
    assert ("Masks turned" in describe(read(tmp_path))) == (orientation in (2, 3, 4))
    save_turned(corner(), mask, 8)  # with an orientation of its own
    assert distance(crop_of(tmp_path).mask, corner()) == 0
    if orientation > 4:
        corner((96, 64)).save(mask)  # painted upright, as its shape shows, and smaller
        assert distance(crop_of(tmp_path).mask, corner()) < 2


def test_alpha_is_a_mask_only_on_request_and_a_sidecar_comes_first(tmp_path):
    image = texture((192, 128))
    image.putalpha(corner())
    image.save(tmp_path / "a.png")
    assert crop_of(tmp_path).mask is None
    assert distance(crop_of(tmp_path, masks="alpha").mask, corner()) == 0
    painted = Image.new("RGBA", image.size, "white")  # white on nothing
    painted.putalpha(other := ImageOps.mirror(corner()))
    painted.save(tmp_path / "A-MaskLabel.PNG")
    assert distance(crop_of(tmp_path, masks="alpha").mask, other) == 0
    assert crop_of(tmp_path, masks="off").mask is None


def test_a_bad_mask_is_named_and_its_picture_is_not_trained_whole(tmp_path):
    for name in ("good", "black", "shape", "broken"):
        picture(tmp_path / f"{name}.png")
    Image.new("L", (128, 128)).save(tmp_path / "black-masklabel.png")
    corner().save(tmp_path / "shape-masklabel.png")
    (tmp_path / "broken-masklabel.png").write_text("text")
    corner().save(tmp_path / "orphan-masklabel.png")
    text = describe(read(tmp_path))
    for line in (
        "Pictures: 1",
        "black.png: its mask black-masklabel.png is all black",
        "shape.png: its mask shape-masklabel.png is 192x128",
        "broken.png: its mask broken-masklabel.png is not a picture",
        "not used: 1 (orphan-masklabel.png)",
    ):
        assert line in text


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The same profile with its red and blue primaries exchanged.
SWAPPED = SRGB.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
WHITE, TIFF = (255, 255, 255), {"format": "TIFF"}


def flat(value, dtype):
    return Image.fromarray(np.full((64, 64), value, dtype))


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("RGBA", (64, 64), (255, 0, 0, 0)), {}, WHITE),
        (Image.new("RGBA", (64, 64), (0, 0, 0, 51)), {}, (204, 204, 204)),
        (Image.new("LA", (64, 64), (0, 0)), {}, WHITE),
        (Image.new("P", (64, 64), 0), {"transparency": 0}, WHITE),
        (Image.new("P", (64, 64), 0), {"transparency": 0, "format": "GIF"}, WHITE),
        (Image.new("RGB", (64, 64), "red"), {"transparency": (255, 0, 0)}, WHITE),
        (flat(32768, np.uint16), {}, (128, 128, 128)),
        (flat(32768, np.uint16), TIFF, (128, 128, 128)),
        (flat(32768, ">u2"), TIFF, (128, 128, 128)),
        (flat(200, np.uint16), {"transparency": 200}, WHITE),
        (flat(0.5, np.float32), TIFF, (128, 128, 128)),
        (Image.new("1", (64, 64), 1), {}, WHITE),
        (Image.new("CMYK", (64, 64), (0, 255, 255, 0)), TIFF, (255, 0, 0)),
        (Image.new("CMYK", (64, 64), (0, 255, 255, 0)), {"format": "JPEG"}, (255, 0, 0)),
        (Image.new("RGB", (64, 64), (180, 120, 90)).convert("LAB"), TIFF, (180, 120, 90)),
        (Image.new("RGB", (64, 64), (9, 99, 199)), {"icc_profile": SRGB}, (9, 99, 199)),
        (Image.new("RGB", (64, 64), (9, 99, 199)), {"icc_profile": SWAPPED}, (199, 99, 9)),
        (Image.new("RGBA", (64, 64), (9, 99, 199)), {"icc_profile": SWAPPED}, (199, 99, 9)),
        (Image.new("RGB", (64, 64), (9, 99, 199)), {"icc_profile": b"broken"}, (9, 99, 199)),
        (Image.new("RGB", (64, 64), (9, 99, 199)), {"exif": b"Exif\0\0broken"}, (9, 99, 199)),
        (Image.new("L", (64, 64), 70), {"icc_profile": SRGB}, (70, 70, 70)),
    ],
)
def test_colours_are_those_that_a_viewer_shows(tmp_path, image, options, colour):
    image.save(tmp_path / "a.png", **options)
    assert crop_of(tmp_path).pixels.getpixel((3, 3)) == pytest.approx(colour, abs=1)


def test_red_hidden_under_transparency_does_not_bleed_into_an_edge(tmp_path):
    image = Image.new("RGBA", (500, 500), (255, 0, 0, 0))
    image.paste((0, 0, 0, 255), (101, 101, 303, 303))
    image.save(tmp_path / "a.png")
    red, green, _ = crop_of(tmp_path, resolution=64).pixels.split()
    assert distance(red, green) == 0


def test_the_crop_is_the_centre_of_the_picture(tmp_path):
    texture((6000, 4000)).save(tmp_path / "a.jpg")
    expected = ImageOps.fit(texture((6000, 4000)), (1216, 832))
    assert distance(crop_of(tmp_path).pixels, expected) < 1.5


@pytest.mark.parametrize("lenient", [False, True])
def test_bad_pictures_are_named_with_the_reason_and_the_rest_train(tmp_path, monkeypatch, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)  # as other packs set it
    for name in ("cut.jpg", "cut.png", "cut.webp", "progressive.jpg"):
        Image.effect_noise((400, 400), 50).save(path := tmp_path / name, progressive="pro" in name)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "text.png").write_text("hello")
    (tmp_path / "raw.CR2").touch()
    picture(tmp_path / "tiny.png", (8, 8))
    picture(tmp_path / "strip.png", (4000, 20))
    picture(tmp_path / "panorama.png", (4000, 400))
    picture(tmp_path / "postscript.eps").rename(tmp_path / "postscript.png")
    dataset = read(tmp_path)
    assert {file: reason[:9] for file, reason in dataset.skipped} == {
        **dict.fromkeys(["cut.jpg", "cut.png", "cut.webp", "progressive.jpg"], "damaged o"),
        **dict.fromkeys(["text.png", "postscript.png"], "not a pic"),
        **dict.fromkeys(["tiny.png", "strip.png"], "too small"),
        "empty.jpg": "an empty ",
        "raw.CR2": ".cr2 is n",
    }
    assert "Heavily cropped: 1 (panorama.png loses 60%)" in describe(dataset)
    assert ImageFile.LOAD_TRUNCATED_IMAGES is lenient


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", FORMATS)
def test_any_damage_gives_a_picture_or_a_reason(tmp_path, suffix):
    save_turned(texture((64, 96)), path := tmp_path / f"a.{suffix}", 6)
    rng, refused = Random(0), 0
    for _ in range(60):
        data = bytearray(path.read_bytes())
        for _ in range(rng.randint(1, 4)):
            struct.pack_into("B", data, rng.randrange(min(300, len(data))), rng.randrange(256))
        try:
            decoded = images.decode(io.BytesIO(data[: rng.choice([None, 200])]), (64, 64))
            assert (decoded.on("white").mode, decoded.colours.size) == ("RGB", (64, 64))
        except SBAError:
            refused += 1
    assert refused
