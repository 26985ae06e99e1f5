"""Folders as other trainers and phones leave them, and the report on them."""

import os
import shutil
import unicodedata

import numpy as np
import pytest
from support import captions, link, picture, read, texture

from sba_core import SBAError
from sba_core.data.duplicates import duplicates
from sba_core.data.report import describe
from sba_core.data.sheet import TILES, contact_sheet
from sba_core.data.subsets import fingerprint


def summary(examples):
    return {example.name: (example.caption, example.repeats) for example in examples}


def test_kohyas_folders_their_parent_and_what_lies_below(tmp_path):
    for name in ("10_sks dog/a", "10_sks dog/close/b", "10_sks dog/2_far/c", "0_off/d", "cats/e"):
        picture(tmp_path / "all" / f"{name}.png")
    picture(tmp_path / "all" / "10_sks dog" / "f.png", caption="asleep")
    picture(tmp_path / "all" / "2024_holiday" / "g.png")
    picture(tmp_path / "all" / "h.png")
    dataset = read(tmp_path / "all")
    assert summary(dataset.examples) == {
        "10_sks dog/a.png": ("sks dog", 10),
        "10_sks dog/close/b.png": ("sks dog", 10),
        "10_sks dog/2_far/c.png": ("far", 2),
        "10_sks dog/f.png": ("asleep", 10),
        "2024_holiday/g.png": ("2024_holiday", 1),
        "cats/e.png": ("cats", 1),
        "h.png": ("all", 1),
    }
    assert dataset.skipped == (("0_off/d.png", "its folder is given 0 repeats"),)
    assert "Repeats: 3 x 10, 3 x 1, 1 x 2, so 35 in an epoch" in describe(dataset)
    assert "Without a caption: 6" in describe(dataset)
    inner = summary(read(tmp_path / "all" / "10_sks dog", trigger="sks").examples)
    assert (inner["a.png"], inner["f.png"]) == (("sks dog", 10), ("sks, asleep", 10))
    assert captions(tmp_path / "all", trigger="zwx")["cats/e.png"] == "zwx"


def test_a_whole_kohya_project_keeps_its_regularisation_pictures_and_samples_apart(tmp_path):
    for name in ("img/5_sks dog/a", "reg/1_dog/b", "model/sample/c"):
        picture(tmp_path / f"{name}.png")
    dataset = read(tmp_path, trigger="sks")
    assert summary(dataset.examples) == {"img/5_sks dog/a.png": ("sks dog", 5)}
    assert summary(dataset.regularisation) == {"reg/1_dog/b.png": ("dog", 1)}
    assert [file for file, _ in dataset.skipped] == ["model/sample"]
    dataset = read(tmp_path, picture(tmp_path / "cats" / "d.png").parent)
    assert [example.name for example in dataset.regularisation] == ["cats/d.png"]
    assert [file for file, _ in dataset.skipped] == ["model/sample", "reg"]


@pytest.mark.parametrize("place", ["dog", "mine/dog"])
def test_regularisation_pictures_get_no_trigger_and_are_not_trained_twice(tmp_path, place):
    picture(tmp_path / "mine" / "a.png")
    picture(tmp_path / place / "b.png")
    picture(tmp_path / place / "c.png", caption="a poodle")
    dataset = read(tmp_path / "mine", tmp_path / place, trigger="zwx")
    assert summary(dataset.examples) == {"a.png": ("zwx", 1)}
    assert summary(dataset.regularisation) == {
        "dog/b.png": ("dog", 1),
        "dog/c.png": ("a poodle", 1),
    }
    assert "Regularisation pictures: 2" in describe(dataset)


def test_a_wrong_regularisation_folder_is_refused(tmp_path):
    picture(tmp_path / "mine" / "a.png")
    (tmp_path / "none").mkdir()
    for other, message in [("mine", "dataset itself"), (".", "dataset itself"), ("none", "empty")]:
        with pytest.raises(SBAError, match=message):
            read(tmp_path / "mine", tmp_path / other)


def test_litter_is_ignored_and_other_files_are_counted(tmp_path):
    picture(tmp_path / "a.jpg", caption="one")
    for name in ("__MACOSX/a.jpg", ".thumbnails/a.jpg", "@eaDir/a.jpg"):
        picture(tmp_path / name)
    for name in ("._a.jpg", "._a.txt", ".DS_Store", "Thumbs.db", "a_0128x0128_sdxl.npz"):
        (tmp_path / name).write_bytes(b"\0\5\x16\7")
    assert describe(read(tmp_path)) == "Pictures: 1\nBuckets: 1 at 128x128"
    for name in ("a.MOV", "b.txt"):
        (tmp_path / name).touch()
    picture(tmp_path / "a-condlabel.png")
    assert describe(read(tmp_path)).splitlines()[2:] == [
        "Captions and masks not used: 2 (a-condlabel.png, b.txt)",
        "Other files: 1 (a.MOV)",
    ]


def test_letter_case_dots_and_shared_stems(tmp_path):
    for name in ("a.JPG", "b.Jpeg", "c.1.jpg", "c.2.jpg", "d.jpg", "d.webp", "e.png", "e.jpg"):
        picture(tmp_path / name)
    for name in ("A.TXT", "B.Caption", "c.1.txt", "c.2.txt", "c.txt", "d.txt", "e.png.txt"):
        (tmp_path / name).write_text(name)
    (tmp_path / "e.txt.txt").write_text("Notepad's")
    assert captions(tmp_path) == {
        "a.JPG": "A.TXT",
        "b.Jpeg": "B.Caption",
        "c.1.jpg": "c.1.txt",
        "c.2.jpg": "c.2.txt",
        "d.jpg": "d.txt",
        "d.webp": "d.txt",
        "e.jpg": "Notepad's",
        "e.png": "e.png.txt",
    }


@pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC"), ("NFD", "NFD")])
def test_names_composed_or_decomposed(tmp_path, forms):
    image, text = (unicodedata.normalize(form, "初音 が (1) [é]") for form in forms)
    picture(tmp_path / "Übung" / f"{image}.png")
    (tmp_path / "Übung" / f"{text}.txt").write_text("found")
    assert list(captions(tmp_path).values()) == ["found"]


def test_a_name_that_is_not_unicode_can_be_reported_and_drawn(tmp_path):
    try:
        picture(tmp_path / os.fsdecode(b"caf\xe9") / os.fsdecode(b"\xff\n.png"))
    except (OSError, UnicodeError):
        pytest.skip("this file system refuses such names")
    dataset = read(tmp_path)
    assert b"caf?/?" in describe(dataset).encode()
    assert dataset.examples[0].caption == "caf"
    assert contact_sheet(dataset).width > 192


def test_nothing_to_train_on_says_what_was_found(tmp_path):
    with pytest.raises(SBAError, match="does not exist"):
        read(tmp_path / "missing")
    with pytest.raises(SBAError, match="folder is empty"):
        read(tmp_path)
    (tmp_path / "photos.zip").touch()
    with pytest.raises(SBAError, match=r"1 \.zip"):
        read(tmp_path)
    picture(tmp_path / "a.png", (8, 8))
    with pytest.raises(SBAError, match=r"a\.png: too small"):
        read(tmp_path)


def test_duplicates_are_reported_even_resized_and_still_train(tmp_path):
    for seed in range(60):
        texture((300, 200), seed).save(tmp_path / f"{seed}.png")
    for shade in range(3):
        picture(tmp_path / f"flat{shade}.png", colour=(shade, 0, 0))
    shutil.copy(tmp_path / "1.png", tmp_path / "1 (1).png")
    texture((300, 200), 2).resize((150, 100)).save(tmp_path / "2.jpg", quality=80)
    texture((300, 200), 2).save(tmp_path / "2.webp")
    dataset = read(tmp_path)
    assert len(dataset.examples) == 66
    assert duplicates(dataset.examples) == [["1 (1).png", "1.png"], ["2.jpg", "2.png", "2.webp"]]
    assert "all trained: 2 (1 (1).png = 1.png; 2.jpg" in describe(dataset)


def count(sheet, colour):
    return (np.array(sheet) == colour).all(-1).sum()


def test_the_sheet_shows_crops_masks_and_captions(tmp_path, cache):
    wide = texture((640, 64)).point(lambda _: 0)
    wide.paste("lime", (150, 0, 490, 64))  # all that the crop keeps
    wide.save(tmp_path / "a.png")
    picture(tmp_path / "b.png", colour="blue")
    mask = texture().point(lambda _: 0)
    mask.paste("white", (0, 0, 64, 128))
    mask.save(tmp_path / "b-masklabel.png")
    sheet = contact_sheet(read(tmp_path, resolution=128))
    assert count(sheet, (0, 255, 0)) == 192 * 48
    assert (
        count(sheet, (0, 0, 255)) == count(sheet, (0, 0, 63)) == pytest.approx(192 * 96, rel=0.06)
    )
    assert contact_sheet(read(tmp_path, resolution=128)).tobytes() == sheet.tobytes()
    (tmp_path / "a.txt").write_text("word " * 3000)
    captioned = contact_sheet(read(tmp_path, resolution=128))
    assert captioned.size == sheet.size and captioned.tobytes() != sheet.tobytes()


def test_a_large_datasets_sheet_has_its_heavy_crops_and_its_last_folder(tmp_path):
    for index in range(2 * TILES):
        picture(tmp_path / f"{index:03}.png", (64, 64), "red" if index < 90 else "blue")
    picture(tmp_path / "zz.png", (640, 64), "lime")
    sheet = contact_sheet(read(tmp_path))
    assert count(sheet, (0, 255, 0)) and count(sheet, (0, 0, 255))
    assert count(sheet, (255, 0, 0)) + count(sheet, (0, 0, 255)) == (TILES - 1) * 192**2


def test_links_are_followed_once_and_never_out_of_the_roots(tmp_path):
    secret = picture(tmp_path / "secret" / "s.png", caption="secret")
    roots, folder = [(tmp_path / name).resolve() for name in ("root", "other")], tmp_path / "root/a"
    picture(folder / "real" / "good.png")
    picture(tmp_path / "other" / "shared" / "far.png")
    for name, target in {
        "stolen.png": secret,
        "real/good.txt": secret.with_suffix(".txt"),
        "real/good-masklabel.png": secret,
        "metadata.csv": secret.with_suffix(".txt"),
        "out": secret.parent,
        "up": folder.parent,
        "again": folder / "real",
        "real/loop": folder,
        "broken.png": folder / "gone.png",
        "itself.png": folder / "itself.png",
        "allowed": tmp_path / "other" / "shared",
    }.items():
        link(folder / name, target)
    dataset = read(folder, roots=roots, trigger="zwx")
    assert summary(dataset.examples) == {"allowed/far.png": ("zwx", 1), "real/good.png": ("zwx", 1)}
    assert not any(example.mask for example in dataset.examples)
    reasons = dict(dataset.skipped)
    assert len(reasons) == 10
    assert sum("extra_model_paths.yaml" in reason for reason in reasons.values()) == 5
    assert captions(folder)["real/good.png"] == "secret"  # a shell's user is not confined
    with pytest.raises(SBAError, match="extra_model_paths"):
        read(folder / "out", roots=roots)


def test_a_file_swapped_for_a_link_after_the_check_is_not_read(tmp_path):
    secret, path = picture(tmp_path / "secret.png"), picture(tmp_path / "root" / "a.png")
    (example,) = read(path.parent, roots=[path.parent.resolve()]).examples
    path.unlink()
    link(path, secret)
    with pytest.raises(SBAError, match="leaves the allowed folders"):
        example.crop()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such files")
def test_a_pipe_is_named_and_not_waited_for(tmp_path):
    picture(tmp_path / "a.png")
    os.mkfifo(tmp_path / "a.txt")
    assert read(tmp_path).skipped == (("a.txt", "a broken link, or not an ordinary file"),)


def test_the_fingerprint_follows_every_edit(tmp_path):
    path, seen = picture(tmp_path / "a.png", caption="one"), set()
    for edit in (
        lambda: None,
        lambda: (tmp_path / "a.txt").write_text("three"),
        lambda: picture(tmp_path / "a-masklabel.png"),
        lambda: path.rename(tmp_path / "b.png"),
    ):
        edit()
        assert fingerprint(tmp_path) == fingerprint(tmp_path) not in seen
        seen.add(fingerprint(tmp_path))
