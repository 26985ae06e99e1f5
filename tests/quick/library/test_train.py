"""`sba_core.train`, as a script calls it."""

import pytest
import torch
from support import DATASET, HELD_OUT, MINI, answer, same_weights, train_arguments

import sba_core
from sba_core.cli import main

SETTINGS = {"steps": 3, "rank": 2, "resolution": 64, "trigger": "zwx", "dtype": "fp32"}


def test_paths_or_a_pipeline_give_the_commands_adapter(tmp_path, pipeline, capsys):
    options = [word for name, value in SETTINGS.items() for word in (f"--{name}", value)]
    assert main(train_arguments(tmp_path / "a.safetensors", *options)) == 0
    expected = sba_core.load_adapter(tmp_path / "a.safetensors")
    capsys.readouterr()
    for number, model in enumerate([MINI, str(MINI), pipeline]):
        result = sba_core.train(model, str(DATASET), f"{tmp_path}/{number}.safetensors", **SETTINGS)
        assert same_weights(result.adapter, expected) and result.adapter.lock
    assert "Training: 100%" in capsys.readouterr().err


def test_a_pipeline_is_left_as_it_was(tmp_path, new_pipeline):
    pipeline = new_pipeline(torch.bfloat16)
    pipeline.unet.requires_grad_()
    before = answer(pipeline.unet, dtype=torch.bfloat16)
    sba_core.train(pipeline, DATASET, tmp_path / "a.safetensors", validation=HELD_OUT, steps=1)
    assert torch.equal(answer(pipeline.unet, dtype=torch.bfloat16), before)
    assert pipeline.vae.dtype == torch.bfloat16
    assert all(p.requires_grad for p in pipeline.unet.parameters())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batchsize": 2}, "no setting 'batchsize'. Write batch_size"),
        ({"steps": "3"}, "steps must be a whole number"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"flip": "no"}, "flip must be true or false"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, settings, message):
    with pytest.raises(sba_core.SBAError, match=message):
        sba_core.train(MINI, DATASET, tmp_path / "a.safetensors", **settings)


def test_the_faster_layers_can_be_declined(unet):
    sba_core.inject_sba_into_diffusers_unet(unet, faster_layers=False)
    assert not any("forward" in vars(module) for module in unet.modules())
