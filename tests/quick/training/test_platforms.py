"""What Windows and Macs do differently, brought about here."""

import errno
import io
import math
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import DATASET, Cancelled, at_step, fit, is_step, read

from sba_core import SBAError, files
from sba_core.data.cache import DiskCache
from sba_core.errors import is_out_of_memory
from sba_core.progress import ConsoleBars, log


def test_a_note_outside_the_consoles_code_page_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    log(ConsoleBars(), "Locked to 'é猫'")
    assert sys.stdout.buffer.getvalue().strip() == b"Locked to '\xe9\\u732b'"


def test_a_console_that_cannot_be_written_does_not_end_a_run(new_backbone, tmp_path, monkeypatch):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", Full())
        patch.setattr(sys, "stderr", Full())
        with ConsoleBars() as listener:
            fit(new_backbone(), read(DATASET, resolution=64), tmp_path, listener, steps=2)
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("MPS backend out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_each_librarys_lack_of_memory_is_recognised(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected


def test_files_that_other_programs_hold_open_do_not_end_a_run(new_backbone, tmp_path, monkeypatch):
    replace, opened, scanned = Path.replace, Path.open, set()

    def held(source, target):
        """A viewer holds the pictures for good, and a scanner every other new file once."""
        if target.suffix == ".png" or target not in scanned:
            scanned.add(target)
            raise PermissionError
        return replace(source, target)

    def in_a_spreadsheet(path, *how, **options):
        if path.suffix == ".csv":
            raise PermissionError
        return opened(path, *how, **options)

    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    monkeypatch.setattr(Path, "replace", held)
    monkeypatch.setattr(Path, "open", in_a_spreadsheet)
    closed = at_step(3, lambda: monkeypatch.setattr(Path, "open", opened))
    assert fit(new_backbone(), read(DATASET), tmp_path, closed).path.exists()
    assert len(next(tmp_path.glob("*/loss.csv")).read_text().splitlines()) == 6


def test_a_macs_way_of_running_out_of_memory_is_known(new_backbone, tmp_path):
    def run_out():
        raise RuntimeError("MPS backend out of memory (MPS allocated: 18.1 GiB)")

    with pytest.raises(SBAError, match=r"ran out of memory.*continues from step 2"):
        fit(new_backbone(), read(DATASET), tmp_path, at_step(2, run_out))


@pytest.fixture
def hold(monkeypatch):
    """Open files as a scanner does. Windows then refuses to delete them, and so do we elsewhere."""
    held, unlink = {}, Path.unlink

    def refusing(path, **options):
        if path in held and not held[path].closed:
            raise PermissionError(errno.EACCES, "Permission denied")
        unlink(path, **options)

    def hold(paths):
        held.update({path: opened.enter_context(path.open("rb")) for path in paths})
        return opened

    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    if os.name != "nt":
        monkeypatch.setattr(Path, "unlink", refusing)
    with ExitStack() as opened:
        yield hold


def test_a_held_state_does_not_end_a_run_and_goes_once_it_is_released(new_backbone, tmp_path, hold):
    def states():
        return sorted(path.stem for path in tmp_path.glob("*/*.sba-run"))

    seen = {}

    def scanner(progress):
        if is_step(progress):
            seen[progress.done] = states()
            if progress.done == 2:
                hold(tmp_path.glob("*/*.sba-run"))
            if progress.done == 5:
                hold([]).close()

    fit(new_backbone(), read(DATASET), tmp_path, scanner, steps=6, save_every=1)
    assert seen[5] == ["step_1", "step_3", "step_4"]
    assert seen[6] == ["step_4", "step_5"]
    assert not states()


def test_held_leftovers_do_not_keep_a_run_from_continuing(new_backbone, tmp_path, hold):
    with pytest.raises(Cancelled):
        fit(new_backbone(), read(DATASET), tmp_path, at_step(2), save_every=1)
    (folder,) = tmp_path.glob("a_run_*")
    for name in (files.partial_name(), "preview_000003_lost.png"):
        (folder / name).touch()
    hold(path for path in folder.iterdir() if path.suffix != ".csv")
    outcome = fit(new_backbone(), read(DATASET), tmp_path, save_every=1)
    assert "Resuming from step 2" in outcome.notes and outcome.path.exists()


def test_a_state_that_cannot_be_opened_is_waited_for_and_never_trained_over(
    new_backbone, tmp_path, monkeypatch
):
    with pytest.raises(Cancelled):
        fit(new_backbone(), read(DATASET), tmp_path, at_step(2))
    opened, waited, seconds = Path.open, [], math.inf

    def exclusively(path, *how, **options):
        if path.suffix == ".sba-run" and sum(waited) < seconds:
            raise PermissionError
        return opened(path, *how, **options)

    monkeypatch.setattr(files.time, "sleep", waited.append)
    monkeypatch.setattr(Path, "open", exclusively)
    with pytest.raises(SBAError, match=r"step_2.sba-run cannot be read. Close the program"):
        fit(new_backbone(), read(DATASET), tmp_path)
    seconds = sum(waited) + 10
    assert "Resuming from step 2" in fit(new_backbone(), read(DATASET), tmp_path).notes


def test_a_held_cache_entry_does_not_keep_the_others_from_being_trimmed(cache, monkeypatch, hold):
    monkeypatch.setenv("SBA_CACHE_GB", "0")
    store = DiskCache()
    with store.in_use():
        for key in "abc":
            store.put(key, b"data")
        hold(cache.glob("a.*"))
    assert [store.has(key) for key in "abc"] == [True, False, False]
