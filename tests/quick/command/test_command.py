import json
import re
import subprocess
import sys

import pytest
from PIL import Image
from support import DATASET, MINI, contents, picture, read, texture
from support import train_arguments as arguments

from sba_core import load_adapter, settings
from sba_core.cli import main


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
        (["--model", tmp_path / "gone"], "There is no model at"),
        (["--model", "demo/gone"], "There is no model at"),
        (["--model", taken], "is cut off"),
        (["--model", MINI / "model_index.json"], "not a .safetensors file"),
        (["--model", next(MINI.glob("unet/*.safetensors"))], "not an SDXL checkpoint"),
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


@pytest.mark.parametrize(
    ("command", "groups"),
    [
        ("train", ["Model", "Dataset", "Adapter", "Train", "Watch"]),
        ("dataset", ["Dataset"]),
        ("inspect", ["Model", "Inspect"]),
        ("sample", ["Model", "Steer", "Sample"]),
        ("export-lora", ["Model", "Export"]),
    ],
)
def test_help_lists_every_setting_of_the_nodes_and_imports_nothing_heavy(command, groups):
    line = [sys.executable, "-X", "importtime", "-m", "sba_core", command, "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    for group in groups:
        for setting in getattr(settings, f"{group}Settings").describe():
            assert f"--{setting.name.replace('_', '-')}" in done.stdout
    assert not re.search("torch|numpy|PIL|transformers", done.stderr)


@pytest.mark.parametrize("line", ["", "train", "train --steps many", "sample --what", "dataset"])
def test_a_wrong_command_line_gets_one_line_and_exit_code_2(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert len(capsys.readouterr().err.splitlines()) == 1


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
