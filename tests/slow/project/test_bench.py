"""That the benchmark runs and measures truly. No time is asserted."""

import json
import subprocess
import sys

import torch
from support import MINI

from benchmarks.fine_tuning import CONTENDERS, memory
from benchmarks.meters import Allocations, Operations
from harness.environment import ROOT


def test_every_trainer_is_measured(tmp_path):
    command = [sys.executable, "dev.py", "bench", "--cpu", "--cases", "128x2"]
    command += ["--only", "^(?!.*compiled)"]  # the peer takes a minute to compile
    options = ["--unet-config", MINI / "unet" / "config.json", "--json", tmp_path / "a.json"]
    done = subprocess.run(command + options, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (case,) = json.loads((tmp_path / "a.json").read_text())["cases"]
    results = case["training"]
    assert len(results) == 12
    for name, result in results.items():
        assert len(result["seconds"]) == 2, result
        assert f"| {name} | " in done.stdout
    plain, checkpointed = results["PEFT LoRA"], results["PEFT LoRA, checkpointing"]
    assert checkpointed["peak_bytes"] < plain["peak_bytes"]
    assert (
        checkpointed["operations"]
        > plain["operations"]
        > results["Frozen model alone"]["operations"]
    )
    bare, adapted = case["sampling"]["operations"]
    assert bare < adapted


def test_the_meters_count_what_was_allocated_read_and_dispatched():
    read, unread = torch.ones(2, 1000), torch.ones(10)
    with Allocations(torch.device("cpu")) as held, Operations([read, unread]) as operations:
        first = read.T + read.T
        second = first * first
        del first, second
        torch.ones(100)
    assert (held.peak, operations.count, operations.bytes_read) == (16000, 3, 8000)


def test_the_quality_benchmark_compares_every_method(tmp_path):
    small = ["--steps", "20", "--seeds", "1", "--rates", "0.01", "--concepts", "star"]
    command = [sys.executable, ROOT / "dev.py", "bench", "quality", *small, "--output", tmp_path]
    subprocess.run(command, check=True)
    (trial,) = json.loads((tmp_path / "trials.json").read_bytes())["star"]
    sba, wide = (trial[name] for name in ("SBA", "LoRA, equal parameters"))
    assert abs(wide["parameters"] / sba["parameters"] - 1) < 0.05
    assert min(trial[name]["gain"] for name in ("LoRA", "SBA exported as a LoRA")) > 0
    assert (tmp_path / "grid.png").exists()


def test_fused_adalite_fine_tunes_in_under_half_of_adamws_memory():
    adalite, adamw = (memory(CONTENDERS[name]) for name in ("Adalite, fused", "AdamW"))
    assert adalite[0] < 0.3 * adamw[0]
    assert adalite[1] < 0.5 * adamw[1]
