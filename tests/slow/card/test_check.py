"""`python dev.py check`, as from a user's ComfyUI."""

import os
import subprocess
import sys

import pytest
from on_card import card_to_simulate

from harness.environment import ROOT, comfyui_folder

# Makes every process lack what a user's ComfyUI lacks, and a network.
AS_A_USER = """
import sys
sys.modules.update(dict.fromkeys(("diffusers", "peft", "accelerate", "pytest", "playwright")))
def offline(event, args):
    if event == "socket.getaddrinfo" and args[0] not in ("127.0.0.1", None):
        import os
        os._exit(77)
sys.addaudithook(offline)
"""


@pytest.fixture
def check(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AS_A_USER)
    env = os.environ | {"COMFYUI_PATH": str(comfyui_folder()), "PYTHONPATH": str(tmp_path)}

    def check(launcher, *options, **more):
        command = [*launcher, ROOT / "dev.py", "check", "--small", *options]
        done = subprocess.run(command, cwd=tmp_path, env=env | more, capture_output=True, text=True)
        for private in (tmp_path, ROOT, sys.prefix):
            assert str(private) not in done.stdout
        rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
        return done.returncode, {name[2:]: rest for name, *rest in rows[2:]}

    return check


@pytest.fixture
def launcher():
    simulated = card_to_simulate()
    return simulated.launcher() if simulated else [sys.executable]


def test_every_check_passes_and_the_loss_of_a_checkpoint_falls(check, launcher, narrow_checkpoint):
    code, rows = check(launcher, "--model", narrow_checkpoint)
    assert code == 0, rows
    passed = {name for name, (result, _) in rows.items() if result == "passed"}
    assert len([name for name in passed if name.startswith("Gradients")]) >= 6
    for model in ("The miniature", "Your checkpoint"):
        assert {f"{model}: {step}" for step in ("train", "sample", "unload")} <= passed
    assert "A step" in passed


def test_a_failure_is_told_without_the_users_files_and_spoils_no_other(check, launcher, tmp_path):
    (file := tmp_path / "my private model.safetensors").write_bytes(b"cut off")
    code, rows = check(launcher, "--model", file)
    assert code == 1
    assert [name for name, row in rows.items() if row[0] == "FAILED"] == ["Your checkpoint: load"]
    assert rows["A step"][0] == "passed"
    assert "private" not in str(rows)


def test_without_a_card_it_says_so(check):
    code, rows = check([sys.executable], CUDA_VISIBLE_DEVICES="")
    assert code == 1 and "finds no CUDA device" in rows["Card"][1]
