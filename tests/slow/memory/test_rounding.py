"""Plans that round, most of them compiled, against the plain path."""

import pytest
import torch
from support import (
    CPU,
    DATASET,
    HELD_OUT,
    fit,
    random_adapter,
    read,
    samples_of,
)

from harness.gradients import least_cosine, plain_gradients, planned_gradients
from sba_core import UNetAdapter
from sba_core.adapter.attachment import Attachment
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.memory.layers.regions import can_compile
from sba_core.settings import AdapterSettings, TrainSettings
from sba_core.training.samples import Item
from sba_core.training.validation import Validator


@pytest.mark.parametrize(
    ("dtype", "options", "least"),
    [
        ("bf16", {}, 0.998),
        ("bf16", {"compile": "on", "checkpointing": "on"}, 0.998),
        ("fp32", {"precision": "8", "compile": "off"}, 0.99),
        ("bf16", {"precision": "8", "compile": "off", "checkpointing": "on"}, 0.99),
        ("bf16", {"precision": "8"}, 0.99),
    ],
)
def test_rounded_paths_point_the_same_way(new_backbone, unet, data, dtype, options, least):
    adapter = random_adapter(unet)
    plan, found = planned_gradients(new_backbone(dtype), adapter, data, **options)
    assert plan.eight_bit == ("precision" in options)
    wanted = options.get("compile", "on" if plan.eight_bit else "off") == "on"
    assert plan.compiled == (wanted and can_compile(CPU))
    assert least <= least_cosine(found, plain_gradients(new_backbone(), adapter, data)) < 1


def test_8_bits_reach_the_same_held_out_loss(new_pipeline, tmp_path):
    dataset, held_out = read(DATASET), read(HELD_OUT)
    judge = DiffusersBackbone(new_pipeline(), CPU)
    items = list(map(Item.holding, samples_of(judge, held_out)))
    validator = Validator(judge, items, TrainSettings(steps=1), batch_size=8)

    def loss(**options):
        backbone = DiffusersBackbone(new_pipeline(torch.bfloat16), CPU)
        start = UNetAdapter.create(backbone.unet, AdapterSettings(), seed=0)
        folder = tmp_path / "_".join(options.values())
        outcome = fit(backbone, dataset, folder, start=start, steps=120, batch_size=2, **options)
        with Attachment(outcome.adapter, judge.unet):
            return validator.loss()

    expected = loss(precision="16")
    assert expected < validator.loss() / 2
    assert loss(precision="8") == pytest.approx(expected, rel=0.03)
    assert loss(precision="8", compile="off") == pytest.approx(expected, rel=0.03)
