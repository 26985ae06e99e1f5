"""Whole projects as kohya, OneTrainer, ai-toolkit and imagefolder lay them out."""

import json

import pytest
from support import captions, fit, picture, read

from sba_core import SBAError
from sba_core.cli import main
from sba_core.data.joining import join
from sba_core.data.report import describe
from sba_core.data.subsets import fingerprint
from sba_core.data.tagging import with_captions
from sba_core.training.encode import encoded


def project(folder, *names):
    for name in names:
        picture(folder / f"{name}.png", (64, 64))
    return folder


def names(examples):
    return [example.name.removesuffix(".png") for example in examples]


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ("images/30_zwx cat/a", "regularization/1_cat/b"),
        ("a", "Reg_Images/b"),
        ("set/train/a", "set/class images/b"),
    ],
)
def test_a_folder_named_for_regularisation(tmp_path, own, other):
    dataset = read(project(tmp_path, own, other))
    assert (names(dataset.examples), names(dataset.regularisation)) == ([own], [other])


@pytest.mark.parametrize(
    "left_out",
    [
        "model/sample/s",
        "output/zwx/samples/s",
        "workspace/run/samples/0 - a cat/s",
        "Dataset XL/100_zwx/_controls/a.depth",
    ],
)
def test_samples_and_controls_are_left_out(tmp_path, left_out):
    dataset = read(project(tmp_path, "Dataset XL/100_zwx/a", left_out))
    assert names(dataset.everything) == ["Dataset XL/100_zwx/a"]


@pytest.mark.parametrize(
    "pictures", [["reg/a"], ["5_zwx/reg/a", "5_zwx/b"], ["masks/a", "hats/b"], ["a", "test/b"]]
)
def test_a_name_with_nothing_to_go_with_is_an_ordinary_folder(tmp_path, pictures):
    assert names(read(project(tmp_path, *pictures)).examples) == sorted(pictures)


@pytest.mark.parametrize("mask", ["mask-img/1_zwx/a", "Masks/a", "img/1_zwx/mask/a"])
def test_a_folder_of_masks(tmp_path, mask):
    project(tmp_path, "img/1_zwx/a", "img/1_zwx/b", mask, f"{mask}_gone")
    dataset = read(tmp_path)
    assert [e.mask and e.mask.file.name for e in dataset.examples] == [f"{mask}.png", None]
    assert f"masks not used: 1 ({mask}_gone.png)" in describe(dataset)
    assert [example.mask for example in read(tmp_path, masks="off").examples] == [None, None]


def test_splits_are_trained_validated_and_left_out(tmp_path, new_backbone):
    folder = project(tmp_path / "pets", "train/a", "validation/b", "test/c")
    (folder / "metadata.csv").write_text("file_name,prompt\nvalidation/b.png,two\ntest/c.png,3\n")
    dataset = read(folder)
    assert names(dataset.examples) == ["train/a"]
    assert [(e.name, e.caption) for e in dataset.validation] == [("validation/b.png", "two")]
    assert [file for file, _ in dataset.skipped] == ["test"]
    assert "held-out pictures" in fit(new_backbone(), dataset, tmp_path, steps=2).summary


@pytest.mark.parametrize(
    "repeats",
    [
        {"100_FUJI": 1, "25_12_2023": 1, "00_favourites": 1, "3_close up": 3, "beach": 1},
        {"100_PANA": 1, "101_0412": 1, "25_Dec_2023": 1, "DCIM/100_ABCD": 1},
        {"01_front": 1, "02_side": 1, "03_back": 1},
        {"100_OHWX": 100, "05_cat": 5, "10_1girl": 10, "4_2b nier": 4, "7_may": 7},
    ],
)
def test_dates_cameras_and_ordinals_are_no_repeats(tmp_path, repeats):
    dataset = read(project(tmp_path, *(f"{folder}/a" for folder in repeats)))
    assert {e.name.removesuffix("/a.png"): e.repeats for e in dataset.examples} == repeats


def test_the_report_gives_each_folders_share(tmp_path):
    report = describe(read(project(tmp_path, "6_dog/a", "cats/b", "c")))
    assert "Share of an epoch: 6_dog 75%, (top) 12.5%, cats 12.5%" in report


KOHYA = r"""
[general]
caption_extension = '.tags'
shuffle_caption = true
color_aug = true

[[datasets]]
keep_tokens = 2

  [[datasets.subsets]]
  image_dir = 'D:\lora\zwx\img\cat'
  num_repeats = 7
  class_tokens = 'zwx cat'
  flip_aug = true

  [[datasets.subsets]]
  image_dir = '/content/drive/others/'
  is_reg = true
  class_tokens = 'cat'
  caption_prefix = 'photo of'
"""


@pytest.mark.parametrize("chosen", ["", "dataset.toml"])
def test_kohyas_dataset_file_from_another_machine(tmp_path, chosen):
    project(tmp_path, "img/cat/a", "img/cat/b", "img/cat/old/c", "others/d", "unlisted/e")
    (tmp_path / "img/cat/a.tags").write_text("one, two")
    (tmp_path / "img/cat/a.txt").write_text("not this")
    (tmp_path / "dataset.toml").write_text(KOHYA)
    dataset = read(tmp_path / chosen)
    assert [(e.name, e.caption, e.repeats, e.settings.flip) for e in dataset.everything] == [
        ("img/cat/a.png", "one, two", 7, True),
        ("img/cat/b.png", "zwx cat", 7, True),
        ("others/d.png", "photo of cat", 1, False),
    ]
    assert names(dataset.regularisation) == ["others/d"]
    assert {(e.settings.shuffle_tags, e.settings.keep_tags) for e in dataset.examples} == {
        (True, 2)
    }
    assert read(tmp_path / chosen, keep_tags=5).examples[0].settings.keep_tags == 5
    assert "not followed: 1 (color_aug)" in describe(dataset)
    before = fingerprint(tmp_path / chosen)
    (tmp_path / "others/d.tags").write_text("new")
    assert fingerprint(tmp_path / chosen) != before


def test_each_subset_is_encoded_with_its_own_settings(tmp_path, new_backbone):
    project(tmp_path, "img/cat/a", "others/d")
    (tmp_path / "dataset.toml").write_text(KOHYA)
    with encoded(new_backbone(), read(tmp_path)) as data:
        assert [len(item.latents) for item in (*data.items, *data.regularisation)] == [2, 1]


def subset(path, more=""):
    return f"[[datasets]]\n[[datasets.subsets]]\nimage_dir = '{path}'\n{more}"


@pytest.mark.parametrize("written", ["{secret}", "../secret", "a/../../secret"])
def test_a_dataset_file_leads_elsewhere_only_when_named_and_allowed(tmp_path, written):
    secret, root = project(tmp_path / "secret", "s"), project(tmp_path / "root", "a/b")
    (config := root / "dataset.toml").write_text(subset(written.format(secret=secret)), "utf-8")
    assert read(config).examples[0].picture.file.path.parent == secret.resolve()
    for path, roots in [(root, None), (config, [root.resolve()])]:
        with pytest.raises(SBAError, match="is not found"):
            read(path, roots=roots)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (subset("gone"), "'gone' is not found"),
        (subset("a", "num_repeats = 'ten'"), "num_repeats must be a whole number"),
        (subset("a", "num_repeats = -1"), "from 0 to 1000"),
        (subset("a", "keep_tokens = 'x'"), "keep_tags"),
        ('[[datasets]]\nimage_dir = "C:\\Users"', "single quotes"),
        ("image_dir = 'a'", "lists no folders"),
        (subset("a", f"caption_prefix = '{'x' * 1001}'"), "caption_prefix is longer than"),
        (subset("a") * 201, "more than 200"),
    ],
    ids=range(8),
)
def test_a_dataset_file_that_cannot_be_followed_stops(tmp_path, text, message):
    (project(tmp_path, "a/b") / "dataset.toml").write_text(text)
    with pytest.raises(SBAError, match=rf"dataset\.toml: .*{message}"):
        read(tmp_path)


def test_two_dataset_files_ask_for_a_choice_and_other_toml_is_ignored(tmp_path):
    (project(tmp_path, "a/b") / "recipe.toml").write_text("steps = 5")
    assert names(read(tmp_path).examples) == ["a/b"]
    for name in ("one.toml", "two.toml"):
        (tmp_path / name).write_text(subset("a"))
    with pytest.raises(SBAError, match=r"one\.toml and two\.toml .* Choose one"):
        read(tmp_path)


def test_onetrainers_concepts(tmp_path):
    project(tmp_path, "dog/a red dog", "dog/sub/b", "cat/c", "cat/sub/d", "held/e", "off/f")
    (tmp_path / "prompts.txt").write_text("a cat asleep\na cat awake\n")
    shared = {"prompt_source": "concept", "prompt_path": "C:/ot/prompts.txt"}
    concepts = [
        {"path": "C:/ot/dog", "balancing": 3.0, "text": {"prompt_source": "filename"}},
        {"path": "C:\\ot\\cat", "include_subdirectories": True, "text": shared},
        {"path": "held", "type": "VALIDATION"},
        {"path": "off", "enabled": False},
    ]
    (tmp_path / "concepts.json").write_text(json.dumps(concepts))
    dataset = read(tmp_path)
    assert [(e.name, e.text, e.repeats) for e in dataset.examples] == [
        ("dog/a red dog.png", "a red dog", 3),
        ("cat/c.png", "a cat asleep\na cat awake", 1),
        ("cat/sub/d.png", "a cat asleep\na cat awake", 1),
    ]
    assert names(dataset.validation) == ["held/e"]
    assert "left out by concepts.json: 2 (dog/sub/b.png, off/f.png)" in describe(dataset)
    assert captions(tmp_path / "off", captions="file_names") == {"f.png": "f"}


@pytest.mark.parametrize("key", ["a", "a.png", "/mnt/x/img/a.png", "E:\\sd\\IMG\\a.png"])
def test_kohyas_metadata(tmp_path, key):
    project(tmp_path, "img/a", "img/b")
    entries = {key: {"caption": "a cat", "tags": "solo"}, "b": {"tags": "x", "size": [64, 64]}}
    (tmp_path / "meta_lat.json").write_text(json.dumps(entries))
    (tmp_path / "meta_cap.json").write_text(json.dumps({key: {"caption": "an earlier stage"}}))
    expected = {"img/a.png": "a cat, solo", "img/b.png": "x"}
    assert captions(tmp_path) == expected
    (tmp_path / "meta_lat.json").rename(tmp_path / "mine.json")
    (tmp_path / "d.toml").write_text(subset("img", "metadata_file = '/far/mine.json'"))
    assert captions(tmp_path) == expected


@pytest.mark.parametrize(
    ("document", "caption"),
    [
        ({"a": "a cat"}, "a cat"),
        ({"a.png": {"prompt": ["a cat", "a pet"]}}, "a cat"),
        ([{"file_name": "a.png", "caption": "\x1b[32ma cat\x1b[0m"}], "a cat"),
        ({"title": "Holiday", "date": {"timestamp": "1"}, "views": 3}, "zwx"),
    ],
)
def test_other_json_holds_captions_or_is_an_albums_own(tmp_path, document, caption):
    (project(tmp_path, "a") / "metadata.json").write_text(json.dumps(document))
    (tmp_path / "metal.csv").write_text("no table")
    dataset = read(tmp_path, trigger="zwx")
    assert dataset.examples[0].caption.removeprefix("zwx, ") == caption
    assert not dataset.skipped


def test_a_key_that_fits_two_pictures_is_not_guessed(tmp_path):
    project(tmp_path, "x/a", "y/a")
    (tmp_path / "meta_lat.json").write_text('{"a": {"caption": "whose"}}')
    with pytest.raises(SBAError, match=r"may be x/a\.png or y/a\.png"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["images/a.tags", "images/a.rtf", "captions/a.txt"])
def test_captions_where_they_are_not_read_stop(tmp_path, name):
    (project(tmp_path, "images/a") / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("a cat")
    with pytest.raises(SBAError, match=rf"{name} looks like one\. Save .* images/a\.txt"):
        read(tmp_path)
    (tmp_path / "images/a.txt").write_text("its own")
    assert captions(tmp_path) == {"images/a.png": "its own"}


def test_joined_datasets_keep_their_own_triggers_and_names(tmp_path):
    folders = [project(tmp_path / name, "a") for name in ("dog", "cat", "more/dog")]
    parts = [read(f, trigger=t) for f, t in zip(folders, ["zwx", "qvk", "zwx"], strict=True)]
    joined = join([join(parts[:2]), parts[2]])
    assert {e.name: e.caption for e in joined.examples} == {
        "dog/a.png": "zwx",
        "cat/a.png": "qvk",
        "dog (3)/a.png": "zwx",
    }
    assert joined.settings.trigger == "zwx, qvk"


def test_the_command_checks_several_folders_as_one(tmp_path, capsys):
    folders = [str(project(tmp_path / name, "a")) for name in ("dog", "cat")]
    main(["dataset", *folders, "--json"])
    listed = json.loads(capsys.readouterr().out)["images"]
    assert [each["file"] for each in listed] == ["dog/a.png", "cat/a.png"]


def test_a_taggers_captions_go_to_the_pictures_that_lack_one(tmp_path):
    (project(tmp_path, "a", "b", "c") / "b.txt").write_text("its own")
    dataset = with_captions(read(tmp_path, trigger="zwx"), ["first", "last \\(one\\)"])
    expected = ["zwx, first", "zwx, its own", "zwx, last (one)"]
    assert [example.caption for example in dataset.examples] == expected


def test_a_kohya_config_leads_to_its_dataset_file(tmp_path, capsys):
    (project(tmp_path, "cat/a") / "data.toml").write_text(subset("D:/cat", "num_repeats = 4"))
    (tmp_path / "train.toml").write_text("dataset_config = 'data.toml'\nnetwork_dim = 8")
    main(["dataset", "--recipe", str(tmp_path / "train.toml"), "--json"])
    (listed,) = json.loads(capsys.readouterr().out)["images"]
    assert (listed["file"], listed["repeats"]) == ("cat/a.png", 4)
