"""Real processes, joined by gloo on 127.0.0.1."""

import csv
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from support import MINI, same_weights, texture

from sba_core import load_adapter
from sba_core.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback")

LOCAL = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
# The command itself, which says at its end how much it encoded and how much it reduced.
COUNTING = """
import sys, torch.distributed as dist
from sba_core.cli import main
from sba_core.diffusers.backbone import DiffusersBackbone as Backbone
calls = []
def counted(owner, name, note):
    own = getattr(owner, name)
    setattr(owner, name, lambda *a: calls.append(note(*a)) or own(*a))
counted(Backbone, "encode_image", lambda *_: "picture")
counted(dist, "all_reduce", lambda tensor: tensor.numel() > 1000 and "gradient")
code = main()
print("counted", calls.count("picture"), calls.count("gradient"))
sys.exit(code)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Buckets of 5, 2 and 1, captions of two lengths, and a mask: some batches leave one idle."""
    folder = tmp_path_factory.mktemp("uneven")
    for index, size in enumerate([(64, 64)] * 5 + [(128, 64)] * 2 + [(64, 128)]):
        texture(size, index).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(
            f"a red circle, {index}" + ", blue" * 50 * (index == 1)
        )
    texture((64, 64), 9).convert("L").save(folder / "0-masklabel.png")
    return folder


def line(folder, output, batch, steps, *more):
    words = ["train", "--model", MINI, "--dataset", folder, "--output", output, "--rank", 4]
    words += ["--batch-size", batch, "--steps", steps, "--lr", 2e-3, "--accumulation", 2]
    words += ["--noise-offset", 0.05, "--ema", 0.5, "--flip", "--validate-every", 4, *more]
    return list(map(str, words))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.fixture
def machines(tmp_path):
    """Start a process for each command line, each with a folder and a cache of its own."""
    started = []

    def start(*lines):
        group = {
            "WORLD_SIZE": str(len(lines)),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
        }
        for rank, words in enumerate(lines):
            (home := tmp_path / str(rank)).mkdir(exist_ok=True)
            env = (
                os.environ
                | LOCAL
                | group
                | {"RANK": str(rank), "SBA_CACHE_DIR": str(home / "cache")}
            )
            with (home / "said").open("w") as said:
                command = [sys.executable, "-c", COUNTING, *words]
                started.append(
                    subprocess.Popen(command, cwd=home, env=env, stdout=said, stderr=said)
                )
        return started[-len(lines) :]

    yield start
    for process in started:
        process.kill()


def log(folder):
    path = next(folder.glob("a_run_*/loss.csv"), None)
    return list(csv.DictReader(path.read_text().splitlines())) if path else []


def wait_for_step(folder, step, process):
    while len(log(folder)) <= step:
        assert process.poll() is None
        time.sleep(0.01)


def assert_near(a, b, steps):
    """Far nearer than either is to where it began."""
    ours, theirs = (load_adapter(folder / "a.safetensors") for folder in (a, b))
    for p, q in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert (p - q).norm() < 1e-3 * q.norm()
    assert len(log(a)) == steps + 1
    for column in ("loss", "validation"):
        ours, theirs = (torch.tensor([float(row[column] or 0) for row in log(f)]) for f in (a, b))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)


def test_two_machines_share_the_work_and_give_one_process_at_twice_the_batch(
    machines, folder, tmp_path
):
    previews = "--preview-prompts", "a", "--preview-steps", 1, "--trigger", "zwx"
    group = machines(*[line(folder, "a.safetensors", 2, 8, *previews)] * 2)
    assert [process.wait(300) for process in group] == [0, 0]
    for rank in "01":
        assert (tmp_path / rank / "said").read_text().endswith("counted 8 8\n")  # of 16 latents
    assert {path.name for path in (tmp_path / "1").iterdir()} == {"cache", "said"}
    assert main(line(folder, tmp_path / "one" / "a.safetensors", 4, 8, *previews)) == 0
    assert_near(tmp_path / "0", tmp_path / "one", 8)


def test_when_either_is_killed_the_other_ends_and_the_run_resumes_exactly(
    machines, folder, tmp_path
):
    words, home = line(folder, "a.safetensors", 1, 40, "--save-every", 5), tmp_path / "0"
    for victim, step in ((1, 7), (0, 22)):
        group = machines(words, words)
        wait_for_step(home, step, group[0])
        group[victim].kill()
        assert group[1 - victim].wait(60) == 1  # against the 30 minutes that silence is given
        assert "processes has stopped" in (tmp_path / str(1 - victim) / "said").read_text()
    assert len(list(home.glob("a_stopped_at_*"))) == 1
    assert [process.wait(300) for process in machines(words, words)] == [0, 0]
    assert "Resuming from step" in (home / "said").read_text()

    unbroken = line(folder, "whole/a.safetensors", 1, 40)
    assert [process.wait(300) for process in machines(unbroken, unbroken)] == [0, 0]
    assert same_weights(*(load_adapter(f / "a.safetensors") for f in (home, home / "whole")))
    assert log(home) == log(home / "whole")


def test_machines_that_differ_are_told_in_what(machines, folder, tmp_path):
    group = machines(*(line(folder, "a.safetensors", 1, 2, "--seed", seed) for seed in (0, 1)))
    assert [process.wait(300) for process in group] == [1, 1]
    assert "differs from the first in: seed, adapter." in (tmp_path / "1" / "said").read_text()


def test_ctrl_c_on_torchrun_saves_and_one_process_continues(folder, tmp_path, capsys):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "-m", "sba_core"]
    words = line(folder, output := tmp_path / "a.safetensors", 1, 30)
    with subprocess.Popen(launcher + words, env=os.environ | LOCAL) as torchrun:
        wait_for_step(tmp_path, 3, torchrun)
        torchrun.send_signal(signal.SIGINT)
    (stopped,) = tmp_path.glob("a_stopped_at_*")
    assert main(line(folder, output, 2, 30)) == 0
    step = load_adapter(stopped).metadata["sba_steps"]
    assert f"Resuming from step {step}\n" in capsys.readouterr().out
    assert main(line(folder, tmp_path / "one" / "a.safetensors", 2, 30)) == 0
    assert_near(tmp_path, tmp_path / "one", 30)
