"""Finding adapters by content, installing them, and bundles."""

import base64
import hashlib
import io
import json
import random
import stat
import struct
import zipfile

import pytest
from PIL import Image
from support import contents, random_adapter, same_weights

from sba_core import SBAError, load_adapter, save_adapter
from sba_core.adapter.file import read_header
from sba_core.data import listing
from sba_core.data.cache import DiskCache
from sba_core.names import portable
from sba_core.sharing import installed as installed_module
from sba_core.sharing.bundle import MANIFEST, install_bundle, write_bundle
from sba_core.sharing.identity import FileIdentity, recorded, tail_of
from sba_core.sharing.installed import InstalledAdapters
from sba_core.sharing.staging import install, staged
from sba_core.sharing.summary import summary_of

WORKFLOW = {"nodes": [], "note": "初音 (year:2019)"}


def new_library(base):
    roots = [base / "models", base / "output"]
    for root in roots:
        root.mkdir(parents=True)
    return InstalledAdapters(roots, DiskCache())


@pytest.fixture
def ours(tmp_path):
    return new_library(tmp_path / "ours")


@pytest.fixture
def theirs(tmp_path):
    return new_library(tmp_path / "theirs")


@pytest.fixture
def write(shared_pipeline):
    def write(path, seed=0, **metadata):
        save_adapter(random_adapter(shared_pipeline.unet, seed, rank=1), path, metadata)
        return path

    return write


@pytest.fixture
def members(ours, write, tmp_path):
    """A good bundle's, by name."""
    paths = [write(ours.roots[0] / f"{name}.safetensors", seed) for seed, name in enumerate("ab")]
    write_bundle(target := tmp_path / "good.zip", WORKFLOW, paths, ours)
    with zipfile.ZipFile(target) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def identity_of(path, source=""):
    return FileIdentity(hashlib.sha256(path.read_bytes()).hexdigest(), tail_of(path), source)


def zipped(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def installed(library):
    return {p.name: p.read_bytes() for p in library.roots[0].iterdir()}


def test_a_file_is_found_by_content_and_an_impostor_is_refused(ours, write):
    first = write(ours.roots[0] / "chars" / "a.safetensors")
    identity = identity_of(first, "https://example.com/a")
    assert ours.find("chars\\a.safetensors", identity) == first

    moved = first.rename(ours.roots[1] / "Übung.SAFETENSORS")
    write(first, seed=1)
    assert ours.find("chars/a.safetensors", identity) == moved
    assert ours.find("chars/a.safetensors") == first
    moved.unlink()
    for name, problem in (("chars/a.safetensors", "is not the one"), ("b.safetensors", "is no")):
        with pytest.raises(SBAError, match=problem) as refusal:
            ours.find(name, identity)
        assert all(part in str(refusal.value) for part in (name, identity.sha256, identity.source))


def test_a_file_that_another_of_its_name_hides_is_found(ours, write):
    hidden = write(ours.roots[1] / "a.safetensors")
    write(ours.roots[0] / "a.safetensors", seed=1)
    assert ours.find("a.safetensors", identity_of(hidden)) == hidden


def test_no_name_leads_out_of_the_library(ours, write):
    outside = write(ours.roots[0].parent / "outside.safetensors")
    for name in (
        "../outside.safetensors",
        "..\\outside.safetensors",
        str(outside),
        "\0",
        "a" * 9999,
    ):
        with pytest.raises(SBAError, match="There is no adapter"):
            ours.find(name, identity_of(outside))


def test_only_the_likely_file_is_hashed_and_only_once(ours, write, monkeypatch):
    monkeypatch.setattr(listing, "CLOCK_TICK", 0)
    paths = [write(ours.roots[0] / f"{seed}.safetensors", seed) for seed in range(6)]
    hashed, sha256_of = [], installed_module.sha256_of
    monkeypatch.setattr(installed_module, "sha256_of", lambda p: hashed.append(p) or sha256_of(p))
    for _ in range(3):
        restarted = InstalledAdapters(ours.roots, DiskCache())
        assert restarted.find("old.safetensors", identity_of(paths[4])) == paths[4]
    assert hashed == [paths[4]]
    write(paths[4], seed=9)
    assert ours.sha256(paths[4]) == identity_of(paths[4]).sha256


def test_an_unwritable_cache_does_not_stop_a_file_from_loading(ours, write, monkeypatch, tmp_path):
    monkeypatch.setattr(listing, "CLOCK_TICK", 0)
    monkeypatch.setenv("SBA_CACHE_DIR", str((path := write(ours.roots[0] / "a.safetensors")) / "x"))
    assert InstalledAdapters(ours.roots, DiskCache()).find(path.name, identity_of(path)) == path


def test_a_record_counts_for_its_own_name_alone():
    hashes = json.dumps({"a": {"sha256": "A" * 64}})
    assert recorded(hashes, "a") == FileIdentity("a" * 64)
    assert recorded(hashes, "b") is recorded("", "a") is None
    for damaged in (
        "{",
        "[]",
        '{"a": 1}',
        '{"a": {"sha256": "x"}}',
        '{"a": {"sha256": 1}}',
        "[" * 10**5,
    ):
        with pytest.raises(SBAError, match="damaged"):
            recorded(damaged, "a")


def test_installing_overwrites_and_hides_nothing_and_keeps_no_twin(ours, write, tmp_path):
    write(ours.roots[0] / "a.safetensors", 1), write(ours.roots[1] / "a_2.safetensors", 2)
    before = contents(ours.roots[1]), installed(ours)
    uploads = [write(tmp_path / "new", 3), tmp_path / "twin"]
    uploads[1].write_bytes((ours.roots[1] / "a_2.safetensors").read_bytes())
    done = install(ours, ours.roots[0], [staged("a.safetensors", path) for path in uploads])
    assert [(one.name, one.new) for one in done] == [
        ("a_3.safetensors", True),
        ("a_2.safetensors", False),
    ]
    assert contents(ours.roots[1]) == before[0]
    assert before[1].items() < installed(ours).items()


def test_a_failure_halfway_installs_nothing(ours, write, tmp_path):
    files = [staged(f"{seed}", write(tmp_path / f"{seed}", seed)) for seed in range(2)]
    files[1].path.unlink()
    with pytest.raises(FileNotFoundError):
        install(ours, ours.roots[0], files)
    assert not installed(ours)


def test_names_are_made_fit_for_windows():
    assert [portable(name) for name in ("a:b?", "CON", "nul.x", "a. ", "console", "初音 (1)")] == [
        *("a_b_", "_CON", "_nul.x", "a", "console", "初音 (1)")
    ]
    assert len(portable("初" * 500).encode()) <= 200


@pytest.mark.parametrize("top", ["", "My bundle/", "./", "a\\"])
def test_a_bundle_opens_as_made_or_zipped_again(members, theirs, tmp_path, top):
    again = {top + name: data for name, data in members.items()}
    if top:
        again |= {"./": b"", f"__MACOSX/._{MANIFEST}": b"", f"{top}.DS_Store": b""}
        again[f"{top}workflow.json"] = json.dumps(WORKFLOW, ensure_ascii=False).encode("utf-8-sig")
    path = zipped(tmp_path / "a.zip", again, zipfile.ZIP_DEFLATED if top else zipfile.ZIP_STORED)
    for new in (True, False):
        workflow, adapters = install_bundle(path, theirs, theirs.roots[0])
        assert workflow == WORKFLOW and [one.new for one in adapters] == [new, new]
        assert installed(theirs) == {n: members[f"adapters/{n}"] for n, *_ in adapters}


def test_a_bundle_names_no_path_and_its_workflow_follows_a_cleaned_adapter(
    ours, theirs, write, tmp_path
):
    thumbnail = "data:image/jpeg;base64,/9j/4AAQ"
    prompt = json.dumps({"name": "chars\\a.safetensors", "text": "saber \\(fate\\)"})
    fine = write(
        ours.roots[0] / "a.safetensors", prompt=prompt, **{"modelspec.thumbnail": thumbnail}
    )
    private = {"dir": "/home/ann/pictures", "workflow": json.dumps(["C:\\Users\\ann\\a.png", 1])}
    leaky = write(ours.roots[1] / "x" / "A.safetensors", 1, **private)
    hashes = json.dumps({p.name: identity_of(p)._asdict() for p in (fine, leaky)})
    workflow = {"nodes": [{"widgets_values": [hashes, "D:\\ann\\x"]}]}

    assert not write_bundle(tmp_path / "clean.zip", WORKFLOW, [fine], ours)
    path = tmp_path / "a.zip"
    assert write_bundle(path, workflow, [fine, leaky, fine], ours)
    data = path.read_bytes()
    assert not any(word in data for word in (b"/ann", b"\\ann", b"Users", bytes(tmp_path)))

    opened, adapters = install_bundle(path, theirs, theirs.roots[0])
    hashes = opened["nodes"][0]["widgets_values"][0]
    found = [theirs.find(p.name, recorded(hashes, p.name)) for p in (fine, leaky)]
    assert len(adapters) == 2 and found[0].read_bytes() == fine.read_bytes()
    assert same_weights(load_adapter(found[1]), load_adapter(leaky))
    assert json.loads(read_header(found[1]).metadata["workflow"]) == ["(path removed)", 1]


def link():
    (entry := zipfile.ZipInfo("adapters/link")).external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry


def manifest(*files, version=1):
    listed = [{"file": file, "sha256": "0" * 64} for file in files]
    return json.dumps({"sba_bundle_format": version, "adapters": listed})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            ({name: b"x"}, "leads outside")
            for name in ("../a", "a/../../b", "..\\a", "/a", "C:\\a", "C:a", "a/.. /b")
        ),
        ({link(): b"workflow.json"}, "holds a link"),
        ({"adapters/b.safetensors": b"text"}, "b.safetensors is cut off"),
        ({"adapters/b.safetensors": None}, "b.safetensors' is missing"),
        ({"workflow.json": None}, "workflow.json' is missing"),
        ({"workflow.json": b"{"}, "workflow.json is damaged"),
        ({"workflow.json": b"[" * 10**5}, "workflow.json is damaged"),
        ({"workflow.json": b"{}"}, "is not a workflow"),
        ({MANIFEST: None}, "not one bundle"),
        ({MANIFEST: manifest(version=2)}, "format 2.*Update"),
        ({MANIFEST: b'{"sba_bundle_format": 1, "adapters": [1]}'}, "bundle.json is damaged"),
        ({MANIFEST: manifest("adapters/a.safetensors")}, "not the file that it lists"),
        ({MANIFEST: manifest("../a")}, "is missing"),
        ({"zeros": 10**8}, "over 20 times its size"),
        ({"workflow.json": 33 * 10**6}, "at most 32 MB"),
        ({f"{number:0999}": b"" for number in range(2100)}, "far more files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_bundle_is_refused_and_leaves_nothing(members, theirs, tmp_path, change, message):
    changed = {n: bytes(d) if isinstance(d, int) else d for n, d in (members | change).items()}
    kept = {name: data for name, data in changed.items() if data is not None}
    path = zipped(tmp_path / "bad.zip", kept, zipfile.ZIP_DEFLATED)
    with pytest.raises(SBAError, match=message):
        install_bundle(path, theirs, theirs.roots[0])
    assert not [path for path in theirs.roots[0].parent.rglob("*") if path.is_file()]


def test_an_archive_is_judged_by_what_it_declares_and_held_to_it(members, theirs, tmp_path):
    def declaring(size, extra=()):
        with zipfile.ZipFile(path := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in {**members, **dict(extra)}.items():
                archive.writestr(name, data)
            archive.getinfo("adapters/b.safetensors").file_size = size
        return path

    with pytest.raises(SBAError, match="larger than the limit of 16 GB"):
        install_bundle(declaring(17 * 10**9), theirs, theirs.roots[0])
    with pytest.raises(SBAError, match="damaged"):
        install_bundle(
            declaring(9, {"adapters/b.safetensors": bytes(10**8)}), theirs, theirs.roots[0]
        )
    with pytest.raises(SBAError, match="oddly compressed"):
        install_bundle(
            zipped(tmp_path / "b.zip", members, zipfile.ZIP_BZIP2), theirs, theirs.roots[0]
        )
    assert not installed(theirs)


def test_any_damage_to_a_bundle_gives_the_same_files_or_a_named_error(members, theirs, tmp_path):
    good, path, rng = (
        zipped(tmp_path / "a.zip", members).read_bytes(),
        tmp_path / "b",
        random.Random(0),
    )
    expected = {name.split("/")[1]: data for name, data in members.items() if "/" in name}
    refused = 0
    for _ in range(300):
        data = bytearray(good)
        for _ in range(rng.randint(1, 3)):
            at = rng.choice([rng.randrange(200), len(data) - 4 - rng.randrange(900)])
            data[at : at + 4] = struct.pack("<I", rng.getrandbits(rng.choice([1, 8, 32])))
        path.write_bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)
        try:
            assert install_bundle(path, theirs, theirs.roots[0])[0] == WORKFLOW
            assert installed(theirs) == expected
        except SBAError:
            assert not installed(theirs)
            refused += 1
        for file in theirs.files():
            file.unlink()
    assert 150 < refused < 300


def test_a_card_shows_only_a_small_picture_from_the_file_itself(write, tmp_path):
    def thumbnail(url):
        return summary_of(write(tmp_path / "a", **{"modelspec.thumbnail": url}))["thumbnail"]

    def encoded(side):
        Image.new("1", (side, side)).save(data := io.BytesIO(), "PNG")
        return f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"

    assert thumbnail(encoded(64)) == encoded(64)
    svg = f"data:image/svg+xml;base64,{base64.b64encode(b'<svg/>').decode()}"
    for url in ("https://example.com/a.png", svg, encoded(5000), "data:image/png;base64,é"):
        assert thumbnail(url) == ""
    card = summary_of(write(tmp_path / "b", sba_trigger="x" * 10**6))
    assert (card["rank"], card["bases"], len(card["trigger"])) == (1, 3, 1000)
