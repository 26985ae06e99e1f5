import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from support import DATASET, MINI, contents, picture, read, texture

from benchmarks.kills import killed_runs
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
        (["--steps", -1], "steps must be between"),
        (["--output", DATASET / "a.safetensors"], "outside the dataset"),
        (["--output", taken / "a.safetensors"], "Cannot write"),
        (["--min-timestep", 9, "--max-timestep", 8], "must not be above"),
        (["--adapter", taken], "not a safetensors file"),
        (["--lr", "nan"], "lr must be between"),
    ]:
        assert main(arguments(tmp_path / "a.safetensors", *more)) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]
    assert taken.read_text() == "precious"
    assert not (tmp_path / "a.safetensors").exists()


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
def test_ctrl_c_saves_and_the_same_command_continues_and_then_has_nothing_to_do(tmp_path, capsys):
    command = arguments(output := tmp_path / "a.safetensors", "--steps", 60)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([SBA, *command], **pipes) as process:
        assert any("loss=" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        said, _ = process.communicate()
    assert process.returncode == 130
    (kept,) = tmp_path.glob("*.safetensors")
    assert kept.name in said

    assert main(command) == 0
    step = load_adapter(kept).metadata["sba_steps"]
    assert f"Resuming from step {step}\n" in capsys.readouterr().out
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


def test_every_option_has_help(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    assert "--preview-prompts LINE" in capsys.readouterr().out


def test_dataset_lists_exports_and_draws_without_torch_or_touching_the_folder(tmp_path):
    folder, out = tmp_path / "data", tmp_path / "out"
    texture((300, 150)).save(picture(folder / "3_dog" / "初.jpg", caption="café"))
    picture(tmp_path / "class" / "b.png")
    (folder / "empty.png").touch()
    before = contents(folder)
    code = "import sys, sba_core.cli; sys.exit(sba_core.cli.main() or 'torch' in sys.modules)"
    options = ["--resolution", "128", "--trigger", "zwx", "--json", "--export", out]
    options += ["--sheet", tmp_path / "sheet.png", "--regularisation", tmp_path / "class"]
    printed = subprocess.check_output([sys.executable, "-c", code, "dataset", folder, *options])
    assert json.loads(printed) == {
        "images": [
            {"file": "3_dog/初.jpg", "caption": "zwx, café", "bucket": [128, 64], "repeats": 3}
        ],
        "skipped": [{"file": "empty.png", "reason": "an empty file"}],
        "regularisation": [
            {"file": "class/b.png", "caption": "class", "bucket": [128, 128], "repeats": 1}
        ],
    }
    crop = read(folder, resolution=128).examples[0].crop().pixels
    assert Image.open(out / "3_dog" / "初.jpg.png").tobytes() == crop.tobytes()
    assert (out / "regularisation" / "class" / "b.png.png").exists()
    assert Image.open(tmp_path / "sheet.png").width > 2 * 192
    assert contents(folder) == before


def test_dataset_reports_and_refuses_to_write_among_the_pictures(tmp_path, capsys):
    folder = picture(tmp_path / "data" / "data" / "a.png").parents[1]
    before = contents(folder)
    assert main(["dataset", str(folder)]) == 0
    assert capsys.readouterr().out.startswith("Pictures: 1\nBuckets: 1 at 128x128\n")
    for option, place in [("--export", "data/x"), ("--export", "."), ("--sheet", "data/a.png")]:
        assert main(["dataset", str(folder), option, str(tmp_path / place)]) == 1
        assert "outside the dataset" in capsys.readouterr().err
    assert contents(folder) == before


def test_dataset_names_the_files_in_json_even_when_none_can_train(tmp_path, capsys):
    picture(tmp_path / "a.png", (8, 8))
    assert main(["dataset", str(tmp_path), "--json"]) == 1
    printed = capsys.readouterr()
    assert [each["file"] for each in json.loads(printed.out)["skipped"]] == ["a.png"]
    assert "no picture to train on" in printed.err
