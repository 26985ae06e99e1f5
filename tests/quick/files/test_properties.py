"""Whatever is parsed gives a result or an SBAError, in bounded time and memory. All is seeded."""

import contextlib
import copy
import io
import json
import math
import re
import signal
import sys
from collections import Counter
from dataclasses import replace
from random import Random
from zipfile import ZipFile

import psutil
import pytest
import torch
from support import DATASET, STORED, Cancelled, at_step, fit, messages, picture, read

from sba_core import SBAError, load_adapter
from sba_core.adapter import inspection
from sba_core.cli.recipes import read_recipe
from sba_core.data import report
from sba_core.data.cache import DiskCache
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.model.sampler import picture_size
from sba_core.names import parts_of, portable
from sba_core.sharing.bundle import install_bundle
from sba_core.sharing.identity import recorded
from sba_core.sharing.installed import InstalledAdapters
from sba_core.sharing.summary import summary_of
from sba_core.training.state_file import read_run_header, read_state, state_bytes

ODD = [None, True, -1, 0, 2**63, 10**400, 1e308, math.nan, "", "a" * 5000, "\0", "\ud800", "../x"]
ODD += [[], [[]], [2**40, 2**40], {}, {"a": None}, "[" * 100_000, "{}", "null", "F64", "BOOL"]
PIECES = [
    *"0179_-. ,;:'\"\\/[]{}=#*?\t\n\r",
    "10_",
    "é",
    "初",
    "²",
    "٣",
    "\u202e",
    "\ufeff",
    "a.png",
]
PIECES += ["img", "reg", "con", "9" * 30, "file_name", "text"]


@pytest.fixture(autouse=True)
def _bounded():
    """A gigabyte more than is held now, and minutes of processor time for what takes seconds."""
    if sys.platform != "linux":
        yield
        return
    import resource

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(
        resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30, limits[1])
    )
    signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("It does not end."))
    signal.setitimer(signal.ITIMER_VIRTUAL, 300)
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    resource.setrlimit(resource.RLIMIT_DATA, limits)


def holds(case, cases=300):
    """Both outcomes must occur, or the cases would be trying nothing."""
    outcomes = Counter()
    for seed in range(cases):
        try:
            case(Random(seed))
            outcomes["result"] += 1
        except SBAError as error:
            assert str(error)
            outcomes["refused"] += 1
    assert len(outcomes) == 2, outcomes


def scrambled(data, rng, within=None):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(data), within or len(data)) or 1)
        piece = rng.choice([rng.randbytes(1), rng.choice(PIECES).encode(), b"\xff" * 8, b""])
        data[at : at + rng.choice([len(piece), len(piece), 0, 1, len(data)])] = piece
    return bytes(data)


def altered(value, rng):
    """JSON with one part replaced or left out, even inside a string that is JSON itself."""
    if isinstance(value, str) and value[:1] == "{" and rng.random() < 0.8:
        return json.dumps(altered(json.loads(value), rng))
    if not (isinstance(value, dict | list) and value and rng.random() < 0.95):
        return rng.choice(ODD)
    value, key = (
        copy.copy(value),
        rng.choice(list(value if type(value) is dict else range(len(value)))),
    )
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = altered(value[key], rng)
    return value


def mangled_safetensors(data, rng):
    end = 8 + int.from_bytes(data[:8], "little")
    header, way = json.loads(data[8:end]), rng.randrange(4)
    if way == 0:
        return scrambled(data, rng, rng.choice([8, end, None]))
    if way == 1:
        header = altered(header, rng)
    else:
        key = rng.choice(list(metadata := header["__metadata__"]))
        metadata[key] = str(altered(metadata[key], rng))
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def test_adapter_files(tmp_path):
    data, path = (STORED / "1/adapter.safetensors").read_bytes(), tmp_path / "a.safetensors"

    def case(rng):
        path.unlink(missing_ok=True)
        path.write_bytes(mangled_safetensors(data, rng))
        json.dumps(summary_of(path))
        inspection.describe(adapter := load_adapter(path))
        assert all(64 <= side <= 4096 for side in picture_size([adapter], 0, 0))
        adapter.acts_on("a sunset")
        read_recipe(path)

    holds(case, 400)


def test_run_state_files(tmp_path):
    data, path = (STORED / "1/step_4.sba-run").read_bytes(), tmp_path / "a.sba-run"
    whole = read_state(STORED / "1/step_4.sba-run")

    def case(rng):
        path.write_bytes(mangled_safetensors(data, rng) if rng.random() < 0.95 else data)
        torch.testing.assert_close(read_state(path), whole, rtol=0, atol=0)

    holds(case)


def test_run_states_with_a_right_checksum_and_wrong_contents(new_pipeline, tmp_path):
    """The run goes on from the state, or names it and starts again."""
    dataset, outcomes = read(picture(tmp_path / "one" / "a.png", (64, 64)).parent), Counter()

    def run(folder, listener):
        backbone = DiffusersBackbone(new_pipeline(), torch.device("cpu"))
        with contextlib.suppress(Cancelled, SBAError):
            fit(backbone, dataset, folder, listener, ema=0.5, validate_every=1)

    run(tmp_path, at_step(2))
    header, whole = read_run_header(path := next(tmp_path.glob("*/*.sba-run"))), read_state(path)
    kinds = ["attempts", "losses", "validation", "step", "moment", "weights", "average", "best"]
    for seed in range(24):
        rng, state, notes = Random(seed), dict(whole), []
        name = rng.choice([name for name in sorted(state) if kinds[seed % 8] in name])
        tensor = state.pop(name)
        changes = [tensor[None], tensor.long(), tensor * 10**9, -tensor, tensor * math.nan, None]
        if (changed := rng.choice(changes)) is not None:
            state[name] = changed
        (folder := tmp_path / str(seed) / "copied").mkdir(parents=True)
        step = rng.choice([2, 2, -1, 10**30])
        (folder / path.name).write_bytes(state_bytes(replace(header, step=step), state))
        run(
            folder.parent,
            lambda progress, notes=notes: notes.append(progress) or at_step(3)(progress),
        )
        outcomes[
            sum(("Resuming" in note) - ("is damaged" in note) for note in messages(notes))
        ] += 1
    assert set(outcomes) == {1, -1}


def test_bundles(tmp_path):
    data, path = (STORED / "1/bundle.sba.zip").read_bytes(), tmp_path / "a.zip"
    library = InstalledAdapters([home := tmp_path / "deep" / "sba"], DiskCache())
    home.mkdir(parents=True)
    with ZipFile(io.BytesIO(data)) as archive:
        whole = {name: archive.read(name) for name in archive.namelist()}

    def case(rng):
        entries, name = dict(whole), rng.choice(sorted(whole))
        if name.endswith(".json"):
            entries[name] = json.dumps(altered(json.loads(whole[name]), rng))
        else:
            entries["".join(rng.choices(PIECES, k=4))] = entries[name]
        with ZipFile(path, "w") as archive:
            for entry in entries.items():
                archive.writestr(*entry)
        if rng.random() < 0.5:  # the directory is at the end
            path.write_bytes(scrambled(data[::-1], rng, 400)[::-1])
        json.dumps(install_bundle(path, library, home), allow_nan=False)

    holds(case, 600)
    assert {each for each in tmp_path.rglob("*") if each.is_file()} == {path, *library.files()}
    assert len(list(library.files())) == 1


@pytest.mark.parametrize("table", ["metadata.csv", "metadata.jsonl"])
def test_metadata_tables(tmp_path, table):
    rows = [{"file_name": picture(tmp_path / f"{n}.png").name, "text": "a café, red"} for n in "ab"]
    lines = map(json.dumps, rows)
    if table.endswith("csv"):
        lines = ["file_name,text", *('{file_name},"{text}"'.format(**row) for row in rows)]
    text = "\n".join(lines)

    def case(rng):
        data = scrambled(text.encode(rng.choice(["utf-8", "utf-8", "utf-16", "cp1252"])), rng)
        odd = json.dumps(altered(rows[0], rng)).encode()
        (tmp_path / table).write_bytes(odd if rng.random() < 0.2 else data)
        report.describe(dataset := read(tmp_path)).encode()
        assert all(example.caption.encode() for example in dataset.examples)

    holds(case)


def test_folder_names(tmp_path):
    data = next(DATASET.glob("*.png")).read_bytes()

    def case(rng):
        start = rng.choice(["", "0_", "3_"])
        names = [start + "".join(rng.choices(PIECES, k=rng.randint(1, 4))) for _ in range(2)]
        top = tmp_path / str(rng.random())
        folder = top.joinpath(*(portable(re.sub(r"[/\\]", "", name)) for name in names))
        folder.mkdir(parents=True)
        (folder / "a.png").write_bytes(data)
        (example,) = read(top).examples
        assert 1 <= example.repeats <= 1000 and example.caption == " ".join(example.caption.split())

    holds(case)


def test_names_and_records_from_workflows(tmp_path):
    def name(rng):
        parts = parts_of("".join(rng.choices([*PIECES, "..", "C:"], k=rng.randint(1, 6))))
        assert tmp_path.joinpath(*map(portable, parts)).resolve().is_relative_to(tmp_path)

    holds(name, 2000)
    hashes = {"a": {"sha256": "0" * 64, "tail": "", "source": "x"}}
    holds(lambda rng: recorded(json.dumps(altered(hashes, rng)), "a"))


def test_kohya_configs(tmp_path):
    config = {"network_dim": "8", "max_resolution": "512,768", "epoch": 2, "seed": 1.0}
    config |= {"lr_scheduler": "polynomial", "lr_scheduler_power": 1, "lr_warmup_steps": 5}
    config |= {"max_train_steps": 9, "sample_prompts": "a --w 64", "sample_sampler": "euler"}
    config |= {"output_dir": ".", "output_name": "a", "train_data_dir": "b", "flip_aug": True}

    def case(rng):
        (tmp_path / "a.json").write_text(json.dumps(altered(config, rng)))
        read_recipe(tmp_path / "a.json")

    holds(case, 1000)


def test_toml_recipes(tmp_path):
    text = b'model = "a/b"\ndataset = "~/a"\nsteps = 5\nlr = 1e-3\npreview_prompts = ["a"]\n'

    def case(rng):
        (tmp_path / "a.toml").write_bytes(scrambled(text, rng))
        read_recipe(tmp_path / "a.toml")

    holds(case, 1000)
