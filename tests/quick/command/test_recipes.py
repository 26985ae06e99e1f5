import json
import shutil

import pytest
from support import DATASET, MINI, random_adapter, same_weights, train_arguments

from sba_core import SBAError, load_adapter, save_adapter
from sba_core.cli import main
from sba_core.cli.recipes import read_recipe

RECIPE = f"""
model = '{MINI}'
dataset = "Übung"
output = "out/a.safetensors"
trigger = "zwx"
steps = 50
batch-size = 2
lr = 5e-3
lr_gate = 0
precision = 16
rank = 2
inject_into_ffn = true
flip = true
memory_limit = 9
preview_prompts = ["a", "b"]
preview_steps = 1
"""


def test_a_toml_file_and_then_its_adapter_give_the_same_run(tmp_path):
    shutil.copytree(DATASET, tmp_path / "Übung")
    (recipe := tmp_path / "recipe.toml").write_text(RECIPE, "utf-8")
    assert main(["train", "--recipe", str(recipe), "--steps", "2", "--preview-prompts", "c"]) == 0
    first = load_adapter(path := tmp_path / "out" / "a.safetensors")
    used = json.loads(first.metadata["sba_recipe"])
    assert (first.rank, used["steps"], used["batch_size"], used["flip"]) == (2, 2, 2, True)
    assert len(list(tmp_path.glob("out/a_run_*/preview_000000_*"))) == 1

    assert main(train_arguments(tmp_path / "b.safetensors", "--recipe", path)) == 0
    second = load_adapter(tmp_path / "b.safetensors")
    assert same_weights(first, second)
    assert second.metadata["sba_lock"] == first.metadata["sba_lock"]
    assert json.loads(second.metadata["sba_recipe"])["memory_limit"] == 0
    assert read_recipe(path, processes=2)["batch_size"] == 1
    assert main(["dataset", "--recipe", str(recipe)]) == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_as_notepad_saves_it(tmp_path, encoding):
    (clean := tmp_path / "a.toml").write_text(RECIPE, "utf-8")
    (saved := tmp_path / "b.toml").write_text(
        RECIPE.replace(" = ", "\xa0= "), encoding, newline="\r\n"
    )
    assert read_recipe(saved) == read_recipe(clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step = 5", "no setting 'step'. Write steps"),
        ("steps = 1.5", "steps must be a whole number"),
        ("steps = true", "steps must be a whole number"),
        ("flip = 'no'", "flip must be true or false"),
        ("lr = nan", "lr must be between"),
        ("[train]\nsteps = 5", r"remove the line \[train\]"),
        ("lr-gate = 1\nlr_gate = 0", "twice"),
        (r'dataset = "C:\Users\a"', "single quotes"),
        (r'dataset = "C:\new\things"', "single quotes"),
        ("steps: 5", "not TOML"),
        ("#" * 200_000, "larger than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_in_a_recipe_is_named(tmp_path, text, message):
    (path := tmp_path / "a.toml").write_text(text)
    with pytest.raises(SBAError, match=f"The recipe a.toml: .*{message}"):
        read_recipe(path)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [("{", "does not say how"), ('{"output": "/elsewhere.safetensors"}', "no setting 'output'")],
)
def test_a_strangers_adapter_cannot_name_a_path(tmp_path, unet, recipe, message):
    save_adapter(random_adapter(unet), path := tmp_path / "a.safetensors", {"sba_recipe": recipe})
    with pytest.raises(SBAError, match=message):
        read_recipe(path)


@pytest.mark.parametrize(
    "text",
    ["a." * 45000 + "a=1", "[" + '"a" . ' * 15000 + "a]", "x={" + "a." * 45000 + "a=1}"],
    ids=["key", "heading", "inline table"],
)
def test_a_key_of_very_many_parts_is_refused_before_it_is_parsed(tmp_path, monkeypatch, text):
    (path := tmp_path / "r.toml").write_text(text)
    monkeypatch.delattr("sba_core.data.documents.tomllib")
    with pytest.raises(SBAError, match="more than 1000 full stops"):
        read_recipe(path)


def test_epochs_on_the_command_line_replace_a_recipes_steps(tmp_path):
    (recipe := tmp_path / "a.toml").write_text("steps = 50\nbatch_size = 8\nrank = 2")
    output = tmp_path / "a.safetensors"
    assert main(train_arguments(output, "--recipe", recipe, "--epochs", 1)) == 0
    assert load_adapter(output).metadata["sba_steps"] == "2"
