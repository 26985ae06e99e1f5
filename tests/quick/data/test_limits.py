"""Input past a limit is refused without being read, in a process that has little memory."""

import os
import struct
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import picture, read

from sba_core import SBAError
from sba_core.data import folder, images, listing

CAPPED = """
import resource, sys, sba_core.cli, sba_core.data.folder, sba_core.data.sheet
resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
sys.exit(sba_core.cli.main(sys.argv[1:]))
"""


def png_claiming(path, width, height):
    data = bytearray(picture(path).read_bytes())
    struct.pack_into(">II", data, 16, width, height)
    struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    path.write_bytes(data)


def hollow(path, size):
    with path.open("ab") as file:
        file.truncate(size)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_oversized_files_are_named_under_a_memory_cap(tmp_path):
    for name in ("good", "caption", "mask", "file", "table/a", "lines/a"):
        picture(tmp_path / f"{name}.png")
    png_claiming(tmp_path / "pixels.png", 14_000, 14_000)
    png_claiming(tmp_path / "bomb.png", 60_000, 60_000)
    png_claiming(tmp_path / "side.png", 1, 100_000_000)
    png_claiming(tmp_path / "mask-masklabel.png", 14_000, 14_000)
    for name in ("caption.txt", "file.png", "table/metadata.csv"):
        hollow(tmp_path / name, 10**10)
    (tmp_path / "lines" / "metadata.jsonl").write_text("1\n" * 1_000_001)
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, "dataset", tmp_path],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith("Pictures: 1\n"), done.stderr
    skipped = [line for line in done.stdout.splitlines() if line.startswith("Skipped")]
    assert len(skipped) == 10
    assert all("than the limit of" in line for line in skipped)


def test_too_many_files_too_deep_and_too_many_repeats(tmp_path, monkeypatch):
    picture(tmp_path.joinpath("deep", *"a" * listing.MAX_DEPTH, "a.png"))
    assert read(tmp_path / "deep").examples
    with pytest.raises(SBAError, match="over 32 deep"):
        read(tmp_path)

    for index in range(6):
        picture(tmp_path / "1000_many" / f"{index % 2}" / f"{index}.png")
    monkeypatch.setattr(folder, "MAX_EPOCH", 5999)
    with pytest.raises(SBAError, match="6,000 pictures, and the limit is 5,999"):
        read(tmp_path / "1000_many")
    monkeypatch.setattr(listing, "MAX_FILES", 7)  # the two folders count too
    with pytest.raises(SBAError, match="over 7 files"):
        read(tmp_path / "1000_many")


def test_a_workflows_trigger_is_limited(tmp_path):
    with pytest.raises(SBAError, match="trigger must be at most 1000"):
        read(tmp_path, trigger="x" * 1001)


def test_a_flood_of_bad_rows_is_counted(tmp_path):
    picture(tmp_path / "a.png", caption="its own")
    (tmp_path / "metadata.jsonl").write_text("x\n" * 5000)
    skipped = read(tmp_path).skipped
    assert (len(skipped), skipped[-1].reason) == (101, "4,900 more bad rows")


def test_a_picture_is_not_called_damaged_when_memory_is_short(tmp_path, monkeypatch):
    def short(*_):
        raise MemoryError

    picture(tmp_path / "a.png", colour="teal")
    monkeypatch.setattr(images, "_scaled", short)
    with pytest.raises(SBAError, match=r"^There is not enough RAM"):
        read(tmp_path)


def test_threads_decode_no_more_pixels_at_once_than_the_budget():
    budget, held, totals = images._PixelBudget(100), [], []

    def decode(pixels):
        with budget.holding(pixels):
            held.append(pixels)
            totals.append(sum(held))
            time.sleep(0.002)
            held.remove(pixels)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(decode, [60, 30, 150, 60, 30, 30, 60, 10] * 3))
    assert len(totals) == 24 and all(total <= 100 or total == 150 for total in totals)
