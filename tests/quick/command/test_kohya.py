"""kohya's training configs as recipes."""

import json

import pytest
from support import DATASET, MINI

from sba_core import SBAError, load_adapter
from sba_core.cli import main
from sba_core.cli.recipes import read_recipe

TOML = f"""
[model_arguments]
pretrained_model_name_or_path = '{MINI}'
[dataset_arguments]
train_data_dir = '{DATASET}'
resolution = "64,64"
[network_arguments]
network_module = "networks.lora"
network_dim = 2
[optimizer_arguments]
optimizer_type = "Prodigy"
learning_rate = 1.0
lr_scheduler = "cosine_with_restarts"
lr_scheduler_num_cycles = 1
[training_arguments]
max_train_epochs = 1
max_train_steps = 1600
train_batch_size = 8
output_dir = "."
output_name = "zwx.v1"
sample_prompts = "prompts.txt"
huggingface_token = "hf_secret"
"""
GUI = {
    "LoRA_type": "Standard",
    "caption_dropout_rate": 0,
    "color_aug": False,
    "epoch": 10,
    "flip_aug": False,
    "gradient_accumulation_steps": "2",
    "keep_tokens": "1",
    "lr_scheduler": "cosine",
    "lr_warmup": 10,
    "max_resolution": "512,2048",
    "max_timestep": 1000,
    "max_train_epochs": "",
    "max_train_steps": 0,
    "min_snr_gamma": 5,
    "multires_noise_iterations": 6,
    "network_dim": 1024,
    "noise_offset": 0.1,
    "noise_offset_type": "Multires",
    "optimizer": "Adafactor",
    "reg_data_dir": "",
    "sample_prompts": "a --w 64\nb",
    "sample_sampler": "euler_a",
    "seed": 7.0,
    "shuffle_caption": True,
    "text_encoder_lr": 1e-5,
    "unet_lr": 1e-4,
}


@pytest.fixture
def translate(tmp_path):
    def translate(**options):
        (path := tmp_path / "a.json").write_text(json.dumps({"unet_lr": 0} | options))
        said = []
        return read_recipe(path, tell=said.append), "".join(said)

    return translate


def test_a_toml_config_trains_and_says_once_what_is_not_used(tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("# mine\na circle --n red --s 1\n")
    (path := tmp_path / "config.toml").write_text(TOML, "utf-8")
    assert main(["train", "--recipe", str(path)]) == 0
    adapter = load_adapter(tmp_path / "zwx.v1.safetensors")
    used = json.loads(adapter.metadata["sba_recipe"])
    assert (adapter.rank, used["steps"], used["resolution"]) == (2, 2, 64)
    assert (used["lr"], used["optimizer"], used["lr_schedule"]) == (5e-4, "adalite", "cosine")
    assert len(list(tmp_path.glob("*/preview_000000_*"))) == 1
    said = "".join(capsys.readouterr())
    assert said.count("optimizer_type, learning_rate: A LoRA's rates") == 1
    assert "max_train_steps: max_train_epochs gives the length" in said
    assert "huggingface_token" in said and "hf_secret" not in said


def test_the_guis_json(translate):
    values, said = translate(**GUI)
    assert values == {
        "accumulation": 2,
        "epochs": 10,
        "flip": False,
        "keep_tags": 1,
        "lr_schedule": "cosine",
        "max_timestep": 999,
        "min_snr": 5.0,
        "preview_prompts": "a --w 64\nb",
        "resolution": 1024,
        "seed": 7,
        "shuffle_tags": True,
        "steps": 0,
        "warmup": 0.1,
    }
    listed = [line.split(":")[0].strip() for line in said.splitlines()[2:]]
    assert listed == [
        "network_dim",
        "caption_dropout_rate",
        "sample_sampler",
        "unet_lr, optimizer",
        "LoRA_type",
        "multires_noise_iterations",
        "text_encoder_lr",
    ]


@pytest.mark.parametrize(
    ("options", "name", "value"),
    [
        ({"max_train_steps": 200, "epoch": 3, "lr_warmup_steps": 50}, "warmup", 0.25),
        ({"lr_warmup_steps": 0.2}, "warmup", 0.2),
        ({"lr_scheduler": "constant", "lr_warmup": 10}, "warmup", 0.0),
        ({"max_train_epochs": 2, "lr_warmup_steps": 50}, "warmup", None),
        ({"lr_scheduler": "polynomial"}, "lr_schedule", "linear"),
        (
            {"lr_scheduler": "cosine_with_restarts", "lr_scheduler_num_cycles": 3},
            "lr_schedule",
            None,
        ),
        ({"resolution": [768, 768]}, "resolution", 768),
        ({"caption_dropout_rate": "0.05"}, "caption_dropout", 0.05),
        ({"sample_prompts": "a --cn pose.png"}, "preview_prompts", None),
        ({"sample_prompts": "D:/gone/prompts.txt"}, "preview_prompts", None),
        ({"output_dir": "/another/machines/folder"}, "output", None),
    ],
)
def test_an_option_is_set_or_else_listed(translate, options, name, value):
    values, said = translate(**options)
    assert values.get(name) == value
    assert value is not None or "Not used" in said


def test_a_dataset_config_replaces_the_folders(translate, tmp_path):
    folders = {"train_data_dir": "img", "reg_data_dir": "reg"}
    assert translate(**folders)[0] == {
        "dataset": tmp_path / "img",
        "regularisation": tmp_path / "reg",
    }
    assert translate(**folders, dataset_config="d.toml")[0] == {"dataset": tmp_path / "d.toml"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("network_dim = 'many'", "network_dim must be a number"),
        ("network_dim = 4\nresolution = '1,2,3'", "resolution must be like"),
        ("train_data_dir = 5", "train_data_dir must be text"),
        ('{"network_dim": ', "not JSON"),
        ("steps = 5\nlearning_rate = 1e-4", "no setting 'learning_rate'"),
        (
            "[general]\nshuffle_caption = true\nkeep_tokens = 1\n[[datasets]]",
            "Give it as --dataset",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    (path := tmp_path / "a.toml").write_text(text)
    with pytest.raises(SBAError, match=f"The recipe a.toml: .*{message}"):
        read_recipe(path)
