import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import DATASET, MINI

from sba_core import load_adapter
from sba_core.cli import main

SBA = Path(sys.executable).with_name("sba")


def arguments(output, *more):
    paths = ["--model", MINI, "--dataset", DATASET, "--output", output]
    return ["train", *map(str, paths), *map(str, more)]


def test_train_shows_progress_and_writes_the_adapter(tmp_path, capsys):
    output = tmp_path / "new" / "a.safetensors"
    options = ["--steps", 3, "--rank", 2, "--trigger", "zwx", "--inject-into-ffn"]
    assert main(arguments(output, *options, "--dtype", "bf16")) == 0
    printed = capsys.readouterr()
    assert "Training: 100%" in printed.err
    assert "Saved a.safetensors" in printed.out
    adapter = load_adapter(output)
    assert (adapter.rank, adapter.metadata["sba_trigger"]) == (2, "zwx")
    assert any(".ff." in layer.name for layer in adapter.layers)
    assert str(MINI.parent) not in str(adapter.metadata)


def test_speed_ups_that_cannot_run_here_are_left_out_and_named(tmp_path):
    options = ["--steps", 2, "--precision", 8, "--compile", "on", "--cuda-graphs"]
    bare = {"CXX": "missing", "CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [SBA, *arguments(tmp_path / "a.safetensors", *options)]
    done = subprocess.run(command, env=os.environ | bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "in 8 bits. Recomputing nothing. Not compiled" in done.stdout
    assert "No CUDA graphs" in done.stdout
    assert load_adapter(tmp_path / "a.safetensors").lora_B[0].any()


def test_mistakes_get_one_line_and_lose_nothing(tmp_path, capsys):
    (taken := tmp_path / "taken.safetensors").write_text("precious")
    (empty := tmp_path / "empty").mkdir()
    (other := tmp_path / "sd15").mkdir()
    (other / "model_index.json").write_text('{"_class_name": "StableDiffusionPipeline"}')
    for more, message in [
        (["--output", taken], "exists already"),
        (["--dataset", empty], "folder is empty"),
        (["--model", other], "not an SDXL base model"),
        (["--model", empty], "no model_index.json"),
        (["--steps", 0], "steps must be between"),
        (["--lr", "nan"], "lr must be between"),
    ]:
        assert main(arguments(tmp_path / "a.safetensors", *more)) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]
    assert taken.read_text() == "precious"
    assert not (tmp_path / "a.safetensors").exists()


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
def test_ctrl_c_saves_the_run_so_far(tmp_path):
    command = [SBA, *arguments(tmp_path / "a.safetensors", "--steps", 100_000)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as process:
        assert any("loss=" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
    assert process.returncode == 130
    (kept,) = tmp_path.iterdir()
    assert kept.name in said
    assert load_adapter(kept).lora_B[0].any()


def test_help_does_not_wait_for_torch():
    code = "import sys, sba_core.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0
