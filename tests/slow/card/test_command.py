"""Each of the command's jobs on a card."""

import subprocess
import sys

import pytest
from on_card import card_to_simulate
from support import MINI, SMALL_PICTURE, pixels, sampled, train_arguments


@pytest.mark.parametrize(
    "model", [{}, {"name": "NVIDIA GeForce GTX 1660", "capability": 75}], ids=["bf16", "no fp16"]
)
def test_train_sample_inspect_and_export(tmp_path, model):
    simulated = card_to_simulate(**model)

    def sba(*words):
        command = [*(simulated.launcher() if simulated else [sys.executable]), "-m", "sba_core"]
        done = subprocess.run([*command, *map(str, words)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    adapter, on = tmp_path / "a.safetensors", ("--model", MINI)
    watch = "--preview-prompts", "a", "--preview-steps", 1, "--preview-every", 4
    said = sba(*train_arguments(adapter, "--steps", 8, "--lr", 0.01, "--cuda-graphs", *watch))
    assert "With CUDA graphs" in said

    how = "--prompt", "a red circle", "--adapter", adapter
    sba("sample", *on, *how, *SMALL_PICTURE, "--output", tmp_path / "card.png")
    expected, base = sampled(tmp_path / "a.png", *how), sampled(tmp_path / "b.png", *how[:2])
    assert abs(pixels(tmp_path / "card.png") - expected).mean() < abs(base - expected).mean() / 3

    sba("inspect", adapter, *on, "--prompt", "a", "--picture", tmp_path / "gates.png")
    assert pixels(tmp_path / "gates.png").std() > 10
    small = "--pictures", 1, "--steps", 2
    said = sba("export-lora", adapter, *on, *small, "--output", tmp_path / "lora.safetensors")
    assert "Saved lora.safetensors" in said
