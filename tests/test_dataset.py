import random

import numpy as np
import pytest
from PIL import Image, ImageCms
from support import picture

from sba_core import SBAError
from sba_core.data import report
from sba_core.data.buckets import Framing, choose_bucket
from sba_core.data.captions import with_trigger
from sba_core.data.folder import fingerprint, read_dataset
from sba_core.settings import DatasetSettings


def read(folder, root=None, **settings):
    return read_dataset(folder, DatasetSettings(**settings), root=root)


def only(folder):
    (example,) = read(folder).examples
    return example


@pytest.mark.parametrize(
    ("original", "resolution", "bucket"),
    [
        ((3000, 3000), 1024, (1024, 1024)),
        ((6000, 4000), 1024, (1216, 832)),
        ((1080, 1920), 1024, (768, 1344)),
        ((512, 768), 1024, (512, 768)),
        ((160, 160), 1024, (128, 128)),
        ((64, 4000), 64, (64, 64)),
    ],
)
def test_buckets(original, resolution, bucket):
    assert choose_bucket(original, resolution) == bucket


def test_any_bucket_fits_the_area_and_crops_little():
    rng = random.Random(0)
    for _ in range(500):
        width, height = rng.randint(1100, 3000), rng.randint(1100, 3000)
        w, h = choose_bucket((width, height), 1024)
        assert w % 64 == h % 64 == 0
        assert 0.85 * 1024**2 < w * h <= 1024**2
        assert 0.92 < (w / h) / (width / height) < 1.08


def test_size_conditioning_is_the_pictures_own_size_and_crop():
    assert Framing((400, 200), (128, 128)).size_conditioning == (200, 400, 0, 64, 128, 128)
    assert Framing((100, 300), (64, 128)).size_conditioning == (300, 100, 32, 0, 128, 64)


def test_a_folder_as_people_have_it(tmp_path):
    picture(tmp_path / "a.JPG")
    (tmp_path / "A.TXT").write_text("one,\r\ntwo \\(x\\)  \r\n")
    picture(tmp_path / "sub" / "b.1.webp", (200, 100), caption="three")
    picture(tmp_path / "sub" / "c.png")
    (tmp_path / "sub" / "c.png.txt").write_text("four")
    picture(tmp_path / "sub" / "d.png")
    picture(tmp_path / "sub" / "d-masklabel.png")
    picture(tmp_path / "tiny.png", (8, 8))
    picture(tmp_path / "__MACOSX" / "a.png")
    (tmp_path / "._a.jpg").write_bytes(b"fork")
    (tmp_path / "text.png").write_text("hello")
    Image.effect_noise((200, 200), 50).save(cut := tmp_path / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:5000])

    dataset = read(tmp_path, trigger="zwx")
    captions = [example.caption for example in dataset.examples]
    assert captions == ["zwx, one, two (x)", "zwx, three", "zwx, four", "zwx"]
    text = report.describe(dataset)
    for line in ("Pictures: 4", "caption: 1", "cut.jpg: damaged", "text.png: not a", "too small"):
        assert line in text
    assert report.contact_sheet(dataset).size == (264, 264)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_captions_in_windows_encodings(tmp_path, encoding):
    caption = "the dog\u2019s café"
    picture(tmp_path / "a.png").with_suffix(".txt").write_bytes(caption.encode(encoding))
    assert only(tmp_path).caption == caption


@pytest.mark.parametrize(
    ("caption", "expected"),
    [("Cat on a mat", "Cat on a mat"), ("catalog", "cat, catalog"), ("", "cat")],
)
def test_the_trigger_leads_once(caption, expected):
    assert with_trigger(caption, "cat") == expected


def test_a_sideways_photo_is_turned_before_its_bucket_is_chosen(tmp_path):
    stored, exif = Image.new("RGB", (256, 128), "blue"), Image.Exif()
    stored.paste("red", (0, 0, 128, 128))
    exif[0x0112] = 6
    stored.save(tmp_path / "a.png", exif=exif)
    crop = only(tmp_path).crop()
    assert (crop.size, crop.getpixel((100, 5))) == ((128, 256), (255, 0, 0))


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("RGBA", (64, 64), (255, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("P", (64, 64), 0), {"transparency": 0}, (255, 255, 255)),
        (Image.fromarray(np.full((64, 64), 32896, np.uint16)), {}, (128, 128, 128)),
        (Image.new("1", (64, 64), 1), {}, (255, 255, 255)),
        (Image.new("CMYK", (64, 64), (0, 255, 255, 0)), {"format": "TIFF"}, (255, 0, 0)),
        (Image.new("RGB", (64, 64), (9, 99, 199)), {"icc_profile": SRGB}, (9, 99, 199)),
        (Image.new("L", (64, 64), 70), {"icc_profile": SRGB}, (70, 70, 70)),
    ],
)
def test_colours_are_those_that_a_viewer_shows(tmp_path, image, options, colour):
    image.save(tmp_path / "a.png", **options)
    assert only(tmp_path).crop().getpixel((3, 3)) == colour


def test_nothing_to_train_on_says_what_was_found(tmp_path):
    with pytest.raises(SBAError, match="does not exist"):
        read(tmp_path / "missing")
    with pytest.raises(SBAError, match="folder is empty"):
        read(tmp_path)
    (tmp_path / "photos.zip").touch()
    with pytest.raises(SBAError, match=r"1 \.zip"):
        read(tmp_path)
    picture(tmp_path / "a.png", caption="word " * 5000)
    with pytest.raises(SBAError, match=r"a\.png: its caption a\.txt is larger"):
        read(tmp_path)


def test_links_do_not_lead_out_of_the_root(tmp_path):
    secret, root = picture(tmp_path / "secret.png", caption="secret"), tmp_path / "root"
    picture(root / "good.png")
    picture(root / "captioned.png")
    try:
        (root / "link.png").symlink_to(secret)
    except OSError:
        pytest.skip("this account may not make links")
    (root / "captioned.txt").symlink_to(secret.with_suffix(".txt"))
    (root / "up").symlink_to(tmp_path, target_is_directory=True)
    assert sorted(read(root, root).skipped) == ["captioned.png", "link.png", "up"]


def test_the_fingerprint_follows_a_caption(tmp_path):
    picture(tmp_path / "a.png", caption="one")
    before = fingerprint(tmp_path)
    assert fingerprint(tmp_path) == before
    (tmp_path / "a.txt").write_text("three")
    assert fingerprint(tmp_path) != before
