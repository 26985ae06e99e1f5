"""Caption files and tables as people save them, the trigger, and varied tags."""

import csv
import io
import json
from random import Random

import pytest
from support import captions, picture, read

from sba_core import SBAError
from sba_core.data.captions import with_trigger
from sba_core.data.report import describe
from sba_core.data.wordings import wordings
from sba_core.settings import DatasetSettings

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
ROWS = {"a.png": 'the dog\u2019s café; a "sign", 1,5 m', "sub/b é.png": "saber (fate)"}


@pytest.fixture
def folder(tmp_path):
    for name in ROWS:
        picture(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_caption_file_in_each_windows_encoding(folder, encoding):
    text = "  the dog\u2019s café,  \r\n\r\nsaber \\(fate\\),\tposter (year:2019) \r\n"
    (folder / "a.txt").write_bytes(text.encode(encoding))
    assert captions(folder)["a.png"] == "the dog\u2019s café, saber (fate), poster (year:2019)"


def test_any_unicode_caption_is_read_as_it_was_written(tmp_path):
    rng, expected = Random(0), {}
    words = ["a", "1girl", ">_<", "^_^", ":3", "@_@", "\\m/", ",", "café", "Übung", "x²", "£5"]
    words += ["初音ミク", "猫", "кот", "😀", "№5", "“so”", "—"]
    for index in range(500):
        name, text = f"{index}.png", " ".join(rng.choices(words, k=rng.choice([1, 2, 5, 40])))
        path, expected[name] = picture(tmp_path / name, (64, 64)), text
        western = text.encode("cp1252", "replace").decode("cp1252") == text
        path.with_suffix(".txt").write_bytes(text.encode(rng.choice(ENCODINGS[: 3 + western])))
    assert captions(tmp_path) == expected


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("ソファの上で眠る猫", "shift_jis"),
        ("一只猫在沙发上睡觉", "gbk"),
        ("кот на диване", "cp1251"),
        ("1girl, solo, 初音未来, smile, long hair", "gbk"),
        ("1girl, solo, ミク, smile, long hair", "shift_jis"),
        ("zwx\uff0c1girl", "gbk"),
        ("a photo of кот on a sofa", "cp1251"),
    ],
)
def test_another_code_page_is_named_with_the_remedy(folder, text, encoding):
    (folder / "a.txt").write_bytes(text.encode(encoding))
    reason = "its caption a.txt is in an unknown encoding; save it as UTF-8"
    assert read(folder).skipped == (("a.png", reason),)


def test_an_unreadable_table_does_not_leave_its_pictures_to_train_without_captions(folder):
    rows = "file_name,text\n" + "a.png,ソファの上で眠る猫\n"
    (folder / "metadata.csv").write_bytes(rows.encode("shift_jis"))
    with pytest.raises(
        SBAError, match=r"metadata\.csv is in an unknown encoding; save it as UTF-8"
    ):
        read(folder)
    (folder / "a.txt").write_text("its own")
    assert captions(folder) == {"a.png": "its own"}


def test_an_empty_caption_counts_as_none(folder):
    (folder / "a.txt").write_bytes(b"\xef\xbb\xbf \r\n")
    assert 'caption: 2 (a.png, sub/b é.png), trained with "zwx"' in describe(
        read(folder, trigger=" zwx ")
    )


def test_every_file_that_is_not_unicode_is_named(tmp_path):
    for index in range(12):
        path = picture(tmp_path / f"{index:02}.png", (64, 64)).with_suffix(".txt")
        path.write_bytes("café".encode("cp1252" if index else "utf-16"))
    named = ", ".join(f"{index:02}.txt" for index in range(1, 12))
    assert f"Not Unicode, so read as Windows-1252: 11 ({named})" in describe(read(tmp_path))


def said(folder, text, count=99, **settings):
    (folder / "a.txt").write_bytes(text.encode())
    example = read(folder, **settings).examples[0]
    return wordings(example.text, example.settings, count)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a red dog\r\n\r\nthe dog, asleep\r\n", {"a red dog", "the dog, asleep"}),
        ("a red dog\ra brown dog", {"a red dog", "a brown dog"}),
        ("1girl\nlong hair\nsnow\n", {"1girl, long hair, snow"}),
        ("1girl, solo,\nlong hair", {"1girl, solo, long hair"}),
        ("a dog asleep on the\nsofa of a house", {"a dog asleep on the sofa of a house"}),
        ("1girl, zwx ||| red coat ||| best quality", {"1girl, zwx, red coat, best quality"}),
        ("sky;;;cloud, day", {"sky, cloud, day"}),
        ("a {red|blue|} coat", {"a red coat", "a blue coat", "a coat"}),
        ("{masterpiece}, |_|", {"{masterpiece}, |_|"}),
    ],
)
def test_lines_and_kohyas_markup(folder, text, expected):
    assert set(found := said(folder, text)) == expected
    assert found[0] == captions(folder)["a.png"]


def test_shuffling_follows_kohyas_separators(folder):
    found = said(folder, "a, b ||| c;;;d, e ||| f", shuffle_tags=True, keep_tags=0)
    assert set(found) == {"a, b, c, d, e, f", "a, b, e, c, d, f"}


def test_a_placeholder_is_the_trigger(folder, tmp_path_factory):
    assert said(folder, "a photo of [trigger]", trigger="z\\1") == ["a photo of z\\1"]
    with pytest.raises(SBAError, match=r"a\.png holds \[trigger\]\. Set the trigger"):
        read(folder)
    other = picture(tmp_path_factory.mktemp("other") / "c.png", caption="[Trigger], a [name] dog")
    assert read(folder, other.parent, trigger="zwx").regularisation[0].caption == "a dog"


def test_a_list_in_a_row_holds_alternatives_or_tags(folder):
    (folder / "metadata.jsonl").write_text(
        '{"file_name": "a.png", "text": ["one", "two"]}\n'
        '{"image_path": "/far/sub/b \\u00e9.png", "tags": ["one", "two"]}\n'
    )
    assert [example.text for example in read(folder).examples] == ["one\ntwo", "one, two"]


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


CLEAN = [("file_name", "text"), *ROWS.items()]
TABLES = {
    "plain": table(CLEAN, lineterminator="\n"),
    "old Mac": table(CLEAN, lineterminator="\r"),
    "semicolons": table(CLEAN, delimiter=";"),
    "Excel's hint": "sep=;\r\n" + table(CLEAN, delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs": table(CLEAN, delimiter="\t"),
    "title and gaps": table([("My pictures", ""), (), CLEAN[0], ("", ""), *CLEAN[1:], ("", "")]),
    "empty columns": table([("", *row, "", "") for row in CLEAN]),
    "pandas": table([("", " Caption ", "File_Name"), *((1, t, n) for n, t in ROWS.items())]),
    "Windows paths": table([CLEAN[0], *((f".\\{n}".upper(), t) for n, t in ROWS.items())]).replace(
        "/", "\\"
    ),
    "a line break": table(CLEAN).replace("; a", ";\n a"),
    "no quotes": "\n".join(map(", ".join, CLEAN)),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("kind", TABLES)
def test_a_csv_as_spreadsheets_save_it(folder, kind, encoding):
    (folder / "Metadata.CSV").write_bytes(TABLES[kind].encode(encoding))
    assert captions(folder) == ROWS
    assert not read(folder).skipped


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("column", ["text", "caption", "prompt"])
def test_json_lines_as_editors_save_them(folder, column, encoding):
    rows = [json.dumps({"file_name": n, column: t, "id": 1}, ensure_ascii=False) for n, t in CLEAN]
    (folder / "metadata.jsonl").write_bytes(" \r\n\r\n".join(rows[1:]).encode(encoding))
    assert captions(folder) == ROWS
    assert not read(folder).skipped


def test_a_json_array_is_named_as_such(folder):
    (folder / "metadata.jsonl").write_text('[{"file_name": "a.png", "text": "one"}]')
    with pytest.raises(SBAError, match="one JSON array; save it with one object on each line"):
        read(folder)


def test_an_imagefolder_with_splits(tmp_path):
    for name in ("train/a.png", "train/cat/b.png", "test/a.png"):
        picture(tmp_path / "pets" / name)
    (tmp_path / "pets/train/metadata.jsonl").write_text('{"file_name": "a.png", "text": "one"}')
    expected = {"train/a.png": "one", "train/cat/b.png": "cat"}
    assert captions(tmp_path / "pets") == expected


def test_bad_rows_are_named_by_line_and_the_good_ones_count(folder):
    (folder / "metadata.jsonl").write_text(
        '{"file_name": "a.png", "text": "first"}\n'
        '{"file_name": "a.png", "text": "second"}\n'
        '{"file_name": "../a.png", "text": "outside"}\n'
        '{"file_name": "a.png", "text": [7]}\n'
        '{"file_name": "a.png", "te\n'
        f"{'[' * 100_000}\n"
    )
    (folder / "sub" / "metadata.csv").write_text(
        'text,file_name\none,two,three\n"open,x.png\n"b",x.png\nlast,b é.png\n', "utf-8"
    )
    assert captions(folder) == {"a.png": "first", "sub/b é.png": "last"}
    assert [f"{file} {reason[:24]}" for file, reason in read(folder).skipped] == [
        "metadata.jsonl line 2: a.png has anothe",
        "metadata.jsonl line 3: there is no pict",
        "metadata.jsonl line 4: it needs file_na",
        "metadata.jsonl line 5: it is not one wh",
        "metadata.jsonl line 6: it is not one wh",
        "sub/metadata.csv line 2: it has more cell",
        "sub/metadata.csv line 3: check the quotes",
    ]


def test_a_table_without_captions_and_one_that_is_overruled_are_reported(folder):
    (folder / "metadata.csv").write_text("file_name,label\na.png,3\n")
    with pytest.raises(SBAError, match=r"no header with the columns .* gives no caption"):
        read(folder)
    (folder / "metadata.csv").write_text("file_name,text\na.png,row\n")
    (folder / "a.txt").write_text("file")
    assert captions(folder)["a.png"] == "file"
    assert "instead of a table's row: 1 (a.png)" in describe(read(folder))


LONG = "word " * 80


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("Cat on a mat", "Cat on a mat"),
        ("a photo of cat, outside", "a photo of cat, outside"),
        ("catalog", "cat, catalog"),
        ("cat-like, cat ears", "cat, cat-like, cat ears"),
        ("1girl, cat, smile", "cat, 1girl, smile"),
        (f"{LONG}cat", f"cat, {LONG}cat"),
        ("", "cat"),
    ],
)
def test_the_trigger_is_early_and_not_doubled(caption, expected):
    assert with_trigger(caption, "cat") == expected


TAGS = [f"tag {index}" for index in range(20)]


def caption_variants(count=99, **settings):
    found = wordings(", ".join([*TAGS, "zwx"]), DatasetSettings(trigger="zwx", **settings), count)
    return [wording.split(", ") for wording in found]


def test_shuffling_keeps_the_trigger_the_leading_tags_and_every_other():
    shuffled = caption_variants(shuffle_tags=True, keep_tags=2)
    assert len(set(map(tuple, shuffled))) == 16
    for tags in shuffled:
        assert tags[:3] == ["zwx", "tag 0", "tag 1"]
        assert sorted(tags[1:]) == sorted(TAGS)
    assert (
        caption_variants(3, shuffle_tags=True, keep_tags=2) == shuffled[:3]
    )  # a longer run reuses these
    assert caption_variants() == [["zwx", *TAGS]]


def test_tag_dropout_keeps_the_order_and_its_rate():
    thinned = caption_variants(tag_dropout=0.25, caption_variants=99)
    for tags in thinned:
        assert tags[:2] == ["zwx", "tag 0"]
        assert tags[1:] == [tag for tag in TAGS if tag in tags]
    assert sum(len(tags) - 2 for tags in thinned) / (99 * 19) == pytest.approx(0.75, abs=0.03)
    assert caption_variants(1, tag_dropout=1.0, keep_tags=0) == [["zwx"]]


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("qvk, a hat", "qvk, a hat"),
        ("a hat, QVK", "qvk, a hat"),
        ("zwx and qvk", "zwx and qvk"),
        ("hatsune_miku, a hat", "hatsune_miku, a hat"),
        ("a hat", "zwx, qvk, hatsune miku, a hat"),
    ],
)
def test_a_caption_that_has_one_of_several_triggers_gets_no_other(caption, expected):
    assert with_trigger(caption, "zwx, qvk, hatsune miku") == expected


@pytest.mark.parametrize(
    ("trigger", "offered"), [("", True), ("zwx", True), ("Hatsune Miku", False)]
)
def test_a_first_tag_that_all_captions_share_is_offered_as_the_trigger(tmp_path, trigger, offered):
    picture(tmp_path / "a.png", caption="hatsune miku, a hat")
    picture(tmp_path / "b.png", caption="hatsune_miku, a coat")
    assert ('starts with "hatsune miku"' in describe(read(tmp_path, trigger=trigger))) == offered
    picture(tmp_path / "c.png", caption="a coat, hatsune miku")
    assert "starts with" not in describe(read(tmp_path, trigger=trigger))
