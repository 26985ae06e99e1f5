"""The command as a process of its own: stopped, killed, and without a compiler."""

import csv
import os
import signal
import subprocess

import pytest
from support import SBA, contents
from support import train_arguments as arguments

from benchmarks.kills import killed_runs
from sba_core import load_adapter
from sba_core.cli import main


def test_speed_ups_that_cannot_run_here_are_left_out_and_named(tmp_path):
    options = ["--steps", 2, "--precision", 8, "--compile", "on", "--cuda-graphs"]
    bare = {"CXX": "missing", "CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [SBA, *arguments(tmp_path / "a.safetensors", *options)]
    done = subprocess.run(command, env=os.environ | bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "in 8 bits. Recomputing nothing. Not compiled" in done.stdout
    assert "No CUDA graphs" in done.stdout
    assert load_adapter(tmp_path / "a.safetensors").lora_B[0].any()


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_ctrl_c_saves_and_the_same_command_continues_and_then_has_nothing_to_do(
    tmp_path, capsys, stop, code
):
    command = arguments(output := tmp_path / "a.safetensors", "--steps", 60)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([SBA, *command], **pipes) as process:
        assert any("loss=" in line for line in process.stderr)
        process.send_signal(stop)
        said, _ = process.communicate()
    assert process.returncode == code
    (kept,) = tmp_path.glob("*.safetensors")
    assert kept.name in said

    assert main(command) == 0
    step = load_adapter(kept).metadata["sba_steps"]
    assert f"Resuming from step {step}\n" in capsys.readouterr().out
    rows = list(csv.DictReader(next(tmp_path.glob("a_run_*/loss.csv")).read_text().splitlines()))
    assert [int(row["step"]) for row in rows] == list(range(61))
    assert all(float(row["loss"]) > 0 and float(row["lr"]) > 0 for row in rows[1:])
    assert float(rows[-1]["validation"]) < float(rows[0]["validation"])
    before = contents(tmp_path)
    assert main(command) == 0
    assert "finished result of this same run" in capsys.readouterr().out
    assert main([*command, "--seed", "1"]) == 1
    assert "exists already" in capsys.readouterr().err
    assert contents(tmp_path) == before

    further = ["--adapter", output, "--steps", 1, "--lr", 0, "--lr-gate", 0]
    assert main(arguments(tmp_path / "b.safetensors", *further, "--preview-prompts", "x", "y")) == 0
    assert load_adapter(tmp_path / "b.safetensors").lora_B[0].equal(load_adapter(output).lora_B[0])
    assert len(list(tmp_path.glob("b_run_*/preview_*"))) == 4


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot fork")
def test_runs_that_are_killed_continue_to_the_same_weights(tmp_path):
    results = killed_runs(tmp_path, runs=2)
    assert all(result.equal for result in results)
    assert sum(result.in_a_save for result in results) and sum(r.resumed for r in results)
