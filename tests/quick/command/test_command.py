import json
import os
import re
import subprocess
import sys
from unittest.mock import Mock

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from support import (
    DATASET,
    MINI,
    SMALL_PICTURE,
    Cancelled,
    at_step,
    contents,
    fit,
    picture,
    random_adapter,
    read,
    texture,
)
from support import train_arguments as arguments

from sba_core import load_adapter, save_adapter, settings
from sba_core.cli import main
from sba_core.diffusers.backbone import DiffusersBackbone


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
        ("edit", ["Lock"]),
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


@pytest.mark.parametrize("name", ["a.safetensors", "photo.png", "edited.png"])
def test_a_drawing_replaces_only_an_unedited_one_of_its_kind(tmp_path, unet, capsys, name):
    save_adapter(random_adapter(unet), adapter := tmp_path / "a.safetensors")
    folder = picture(tmp_path / "data" / "b.png").parent
    picture(tmp_path / "photo.png")
    sheet = ["dataset", str(folder), "--sheet"]
    gates = ["inspect", str(adapter), "--model", str(MINI), "--picture"]
    edited = tmp_path / "edited.png"
    for line in (sheet, gates, sheet):
        assert main([*line, str(edited)]) == 0
    with Image.open(edited) as image:
        (info := PngInfo()).add_text(*next(iter(image.text.items())))
        image.rotate(90).save(edited, pnginfo=info)
    before = (tmp_path / name).read_bytes()
    for line in (sheet, gates):
        assert main([*line, str(tmp_path / name)]) == 1
        assert "exists already" in capsys.readouterr().err
    assert (tmp_path / name).read_bytes() == before


def test_exported_crops_replace_none_of_the_users_pictures(tmp_path):
    line = ["dataset", str(picture(tmp_path / "data" / "b.png").parent), "--export"]
    assert main([*line, str(tmp_path / "ours")]) == main([*line, str(tmp_path / "ours")]) == 0
    before = picture(tmp_path / "theirs" / "b.png.png", colour="blue").read_bytes()
    assert main([*line, str(tmp_path / "theirs")]) == 1
    assert (tmp_path / "theirs" / "b.png.png").read_bytes() == before


@pytest.mark.parametrize("command", ["export-lora", "sample"])
@pytest.mark.parametrize("hard_links", [True, False])
def test_a_file_that_appears_at_the_output_meanwhile_stays(
    tmp_path, unet, monkeypatch, capsys, command, hard_links
):
    save_adapter(random_adapter(unet), adapter := tmp_path / "a.safetensors")
    output = tmp_path / ("new.png" if command == "sample" else "new.safetensors")
    options = ["--adapter", adapter, *SMALL_PICTURE]
    if command == "export-lora":
        options = [adapter, "--size", 64, "--pictures", 1, "--steps", 2]
    monkeypatch.setattr(
        DiffusersBackbone,
        "encode_prompt",
        lambda self, prompt: output.write_text("precious") and self.encode_text(prompt),
    )
    if not hard_links:  # as on a FAT disk
        monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    assert main(list(map(str, [command, *options, "--model", MINI, "--output", output]))) == 0
    assert output.read_text() == "precious"
    assert f"new_2{output.suffix}" in capsys.readouterr().out
    assert output.with_stem("new_2").stat().st_size > 1000


def test_mistakes_are_told_before_a_model_is_downloaded(tmp_path, capsys, monkeypatch):
    monkeypatch.delattr("sba_core.diffusers.finding._download")
    (file := tmp_path / "file").touch()
    for more, message in [
        (["--dataset", tmp_path / "gone"], "gone"),
        (["--validation", tmp_path / "gone"], "gone"),
        (["--adapter", file], "not a safetensors file"),
        (["--output", file / "a.safetensors"], "Cannot write"),
        (["--output", tmp_path / f"{'猫' * 78}.safetensors"], "too long"),
        (["--output", tmp_path / f"{'a' * 250}.safetensors"], "too long"),
    ]:
        assert main(arguments(tmp_path / "a.safetensors", "--model", "some/one", *more)) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]
    for line in (["sample", "--adapter"], ["export-lora"]):
        output = tmp_path / ("a.png" if line[0] == "sample" else "a.safetensors")
        assert main([*line, str(file), "--model", "some/one", "--output", str(output)]) == 1
    assert list(tmp_path.iterdir()) == [file]


def test_the_longest_name_that_is_accepted_can_stop_and_resume(tmp_path, new_backbone):
    if os.name == "nt":
        pytest.skip("there the whole path may be limited too")
    options = {"file": f"{'a' * 221}.safetensors"}
    with pytest.raises(Cancelled):
        fit(new_backbone(), read(DATASET), tmp_path, at_step(2), **options)
    assert "Resuming from step 2" in fit(new_backbone(), read(DATASET), tmp_path, **options).notes


def test_training_on_two_folders_uses_both(tmp_path, capsys):
    dog, cat = (picture(tmp_path / name / "a.png", (64, 64)).parent for name in ("dog", "cat"))
    output = tmp_path / "out" / "a.safetensors"
    given = ["--model", MINI, "--dataset", dog, "--dataset", cat, "--output", output, "--steps", 2]
    main(["train", *map(str, given)])
    assert "Share of an epoch: dog 50%, cat 50%" in capsys.readouterr().out
    assert load_adapter(output).metadata["sba_steps"] == "2"
