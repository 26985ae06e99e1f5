"""Every plan against the plain path in both hosts, and the way a plan is arrived at."""

import pytest
import torch
from support import (
    MINI,
    load_in_comfyui,
    random_adapter,
    random_data,
    same_weights,
)
from torch.overrides import TorchFunctionMode

from benchmarks.meters import Operations
from harness.checkpoints import SDXL_UNET
from harness.gradients import in_dtype, least_cosine, plain_gradients, planned_gradients
from harness.inprocess import import_comfyui, import_from_pack
from sba_core import SBAError, UNetAdapter
from sba_core.memory.footprint import Shape
from sba_core.memory.planner import choose_plan
from sba_core.memory.recompute import Recompute
from sba_core.model.loss import noised
from sba_core.settings import AdapterSettings, TrainSettings
from sba_core.training.batches import possible_calls
from sba_core.training.samples import Encoded
from sba_core.training.trainer import Trainer

comfy = import_comfyui()
ComfyBackbone = import_from_pack("nodes.host.backbone").ComfyBackbone


def test_every_degree_of_recomputing_gives_the_plain_gradients(new_backbone, unet, data):
    adapter = random_adapter(unet, inject_into_ffn=True, inject_into_resnet=True)
    expected, limit, seen = plain_gradients(new_backbone(), adapter, data), 0.0, []
    backbone = new_backbone()
    with pytest.raises(SBAError, match="does not fit"):
        while True:
            plan, found = planned_gradients(
                backbone, adapter, data, precision="16", memory_limit=limit
            )
            assert all(
                (a - b).norm() < 1e-4 * b.norm() for a, b in zip(found, expected, strict=True)
            )
            seen.append(plan.recompute)
            limit = plan.peak * 0.99e-9
    assert seen[0] == Recompute()
    assert any(what.feed_forwards and not what.blocks for what in seen)
    assert len(seen[-1].blocks) > len(backbone.unet.blocks) / 2


@pytest.mark.parametrize("bypass", [False, True])
def test_8_bits_see_a_lora_and_leave_the_model_as_it_was(unet, data, bypass):
    model, clip, vae = load_in_comfyui()
    layer = "unet.up_blocks.1.attentions.1.proj_out"
    lora = {
        f"{layer}.lora_B.weight": torch.randn(64, 2),
        f"{layer}.lora_A.weight": torch.randn(2, 64),
    }
    with torch.inference_mode():
        apply = comfy.sd.load_bypass_lora_for_models if bypass else comfy.sd.load_lora_for_models
        patched, _ = apply(model, None, lora, 0.1, 0)
    before = {name: p.clone() for name, p in model.model.named_parameters()}
    adapter = random_adapter(unet)
    small, whole, bare = (
        planned_gradients(ComfyBackbone(m, clip, vae), adapter, data, precision=p, compile="off")[1]
        for m, p in ((patched, "8"), (patched, "16"), (model, "16"))
    )
    assert least_cosine(small, whole) > 0.99 > least_cosine(small, bare)
    assert all(torch.equal(p, before[name]) for name, p in model.model.named_parameters())
    assert before.keys() == dict(model.model.named_parameters()).keys()
    assert bypass or not any("forward" in vars(module) for module in model.model.modules())


@pytest.mark.parametrize("precision", ["16", "8"])
def test_a_model_that_comfyui_stores_in_fp8_trains(unet, data, precision):
    with torch.inference_mode():
        model = import_from_pack("nodes.host.diffusers_folder").load_model(
            MINI, torch.float8_e4m3fn
        )
    (exact, clip, vae), adapter = load_in_comfyui(), random_adapter(unet)
    with torch.inference_mode():
        exact.model.load_state_dict(model.model.state_dict())
    backbone = ComfyBackbone(model, clip, vae)
    _, found = planned_gradients(backbone, adapter, data, precision=precision, compile="off")
    expected = plain_gradients(ComfyBackbone(exact, clip, vae), adapter, data)
    assert least_cosine(found, expected) > {"16": 0.9999, "8": 0.99}[precision]


@pytest.fixture
def plans(reshaped, monkeypatch):
    """For SDXL at 1024 px, by the gigabytes free on a card."""
    monkeypatch.setattr("sba_core.memory.planner.keeps_attention_scores", lambda *_: False)
    backbone = reshaped(SDXL_UNET, "meta", torch.bfloat16)
    adapter = UNetAdapter.create(backbone.unet, AdapterSettings())

    def plans(free, samples=1, **options):
        shapes = [Shape(1, 64, 64, 77), Shape(samples, 128, 128, 77)]
        settings, plan = TrainSettings(**options), None
        while True:
            yield (
                plan := choose_plan(
                    backbone, adapter, shapes, settings, free=free * 1e9, failed=plan
                )
            )

    return plans


def test_auto_gives_up_only_as_much_as_the_card_demands(plans):
    large, medium, small, tiny = (next(plans(free)) for free in (23, 9.5, 6.6, 5))
    assert large.recompute == Recompute()
    assert medium.recompute.feed_forwards and not medium.recompute.blocks
    assert 0 < len(small.recompute.blocks) < 70
    assert [plan.eight_bit for plan in (large, medium, small, tiny)] == [False] * 3 + [True]
    for plan in (medium, small, tiny):
        assert 0.9 * plan.room < plan.peak <= plan.room
        assert not (plan.compiled or plan.graphs)
    assert next(plans(23, memory_limit=5)).recompute == tiny.recompute
    assert next(plans(23, checkpointing="on")).peak < 6e9
    assert next(plans(23, checkpointing="on", precision="8")).peak < 4e9


def test_falling_back_ends_in_a_few_tries_and_takes_8_bits_last(plans):
    tried = []
    with pytest.raises(SBAError, match=r"needs more than 11 GB"):
        tried.extend(plans(11))
    assert len(tried) < 20
    first = [plan.eight_bit for plan in tried].index(True)
    assert tried[first - 1].recompute == tried[-1].recompute
    assert not tried[-1].recompute.feed_forwards


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"free": 3}, r"1 at 1024 x 1024 px .* 3 GB is free. You can: lower the dataset's res"),
        ({"free": 5, "precision": "16"}, "You can: set precision to auto"),
        ({"free": 6, "checkpointing": "off"}, "You can: set checkpointing to auto"),
        ({"free": 5, "samples": 8}, "You can: lower batch_size"),
        ({"free": 24, "memory_limit": 2}, "2 GB is allowed.*raise memory_limit"),
    ],
)
def test_where_nothing_fits_it_says_what_to_lower(plans, options, remedy):
    with pytest.raises(SBAError, match=remedy):
        next(plans(**options))


def test_the_largest_batch_is_tried_first_and_a_failure_falls_back(new_backbone, unet):
    backbone, adapter = new_backbone(), random_adapter(unet)
    held, start = random_data((5, 8, 8, 77), (1, 24, 24, 77), (3, 16, 24, 77)), adapter.copy()
    assert sorted(shape.samples for shape in possible_calls(held, 2)[0]) == [1, 1, 1, 2, 2]
    tried = []

    def run_out_twice(_, args):
        tried.append(args[0].shape)
        if len(tried) <= 2:
            raise torch.OutOfMemoryError

    backbone.unet.module.register_forward_pre_hook(run_out_twice)
    settings, random_state = TrainSettings(batch_size=2), torch.get_rng_state()
    with Trainer(backbone, adapter, held, settings) as trainer:
        start.load_state_dict(adapter.state_dict())
        plan = trainer.prepare_unet()
        assert tried == [(2, 4, 16, 24)] * 3
        assert plan.recompute.norms and not plan.eight_bit
        assert "Recomputing the norms" in plan.describe(settings)
    assert same_weights(adapter, start) and not trainer.optimizer.state
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any("forward" in vars(m) or m._forward_hooks for m in backbone.unet.module.modules())


class NoReading(TorchFunctionMode):
    """Fails at whatever would make the host wait for a card."""

    READS = ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__float__", "__int__")

    def __torch_function__(self, func, _, args=(), kwargs=None):
        assert func.__name__ not in self.READS
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("dtype", "optimizer"), [("fp16", "adalite"), ("bf16", "adamw")])
def test_a_step_reads_nothing_back(new_backbone, unet, dtype, optimizer):
    backbone, adapter = new_backbone(dtype), random_adapter(unet)
    samples = in_dtype([random_data((1, 8, 8, 77)).items[0].read()], backbone.dtype)
    held = Encoded.holding(samples, None)
    settings = TrainSettings(steps=1, optimizer=optimizer, checkpointing="on")
    with Trainer(backbone, adapter, held, settings) as trainer:
        trainer.prepare_unet()
        batch = noised(backbone, samples, torch.tensor([500]), torch.Generator())
        trainer._next_batches = lambda: ([batch, batch], 2)
        with NoReading():
            result = trainer._attempt()
    assert result[0] > 0


def test_a_step_on_sdxls_layers_dispatches_under_9000_operations(reshaped, unet):
    deep = {"transformer_layers_per_block": [1, 2, 10], "layers_per_block": 2}
    backbone = reshaped({**unet.config, **deep, "block_out_channels": [32, 96, 128]})
    adapter, settings = UNetAdapter.create(backbone.unet, AdapterSettings()), TrainSettings(steps=1)
    held = random_data((1, 8, 8, 77))
    with Trainer(backbone, adapter, held, settings) as trainer:
        trainer.prepare_unet()
        with Operations() as operations:
            trainer.train_step()
    assert len(adapter.layers) == 582
    assert 5000 < operations.count <= 9000
