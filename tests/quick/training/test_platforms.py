"""What Windows and Macs do differently, brought about here."""

import io
import sys
from pathlib import Path

import pytest
from support import DATASET, at_step, fit, read

from sba_core import SBAError, files
from sba_core.progress import ConsoleBars, say


def test_a_note_outside_the_consoles_code_page_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    say(ConsoleBars(), "Locked to 'é猫'")
    assert sys.stdout.buffer.getvalue().strip() == b"Locked to '\xe9\\u732b'"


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
