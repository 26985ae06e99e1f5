import weakref
from itertools import count

import pytest
import torch
from support import CPU, DATASET, HELD_OUT, fit, picture, read, same_weights

from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.model.loss import Batch, noised
from sba_core.training import trainer


@pytest.fixture
def mixed(tmp_path):
    """Three buckets, and captions of one and three chunks."""
    picture(tmp_path / "data" / "a.png", (200, 100), caption="a red square")
    picture(tmp_path / "data" / "b.png", (100, 210), "blue", caption="a blue square")
    for index in range(4):
        caption = "a green circle, " * (1 + 44 * (index == 0))
        picture(tmp_path / "data" / f"c{index}.png", (70 + index, 70), "green", caption)
    return read(tmp_path / "data", trigger="zwx")


@pytest.fixture
def run(new_pipeline, mixed, tmp_path):
    runs = count()

    def run(pipeline=None, dataset=mixed, validation=None, **settings):
        backbone = DiffusersBackbone(pipeline or new_pipeline(), CPU, "mini")
        settings = {"batch_size": 2, "validation": validation, **settings}
        return fit(backbone, dataset, tmp_path / f"out_{next(runs)}", **settings)

    return run


@pytest.mark.parametrize(
    ("dtype", "optimizer"),
    [("float32", "adalite"), ("bfloat16", "adalite"), ("float32", "adamw")],
)
def test_held_out_loss_falls(run, new_pipeline, dtype, optimizer):
    dataset, held_out = read(DATASET), read(HELD_OUT)
    pipeline = new_pipeline(getattr(torch, dtype))
    outcome = run(pipeline, dataset, held_out, steps=40, optimizer=optimizer)
    before, after = outcome.validation.values()
    assert after < 0.8 * before
    assert {p.dtype for p in outcome.adapter.parameters()} == {torch.float32}


def test_checkpointed_equals_plain(run):
    assert same_weights(run(checkpointing="on").adapter, run(checkpointing="off").adapter)
    assert same_weights(run().adapter, run(cuda_graphs=True).adapter)  # gradients stay allocated
    assert not same_weights(run().adapter, run(seed=1).adapter)


def test_accumulation_equals_a_larger_batch(run, tmp_path, monkeypatch):
    for index, colour in enumerate(["red", "blue", "green", "white"]):
        picture(tmp_path / "four" / f"{index}.png", (64, 64), colour, colour)
    dataset = read(tmp_path / "four")

    def with_fixed_noise(backbone, samples, *_):
        t = torch.tensor([500])
        each = (noised(backbone, [s], t, torch.Generator().manual_seed(0)) for s in samples)
        return Batch(*map(torch.cat, zip(*each, strict=True)))

    monkeypatch.setattr(trainer, "batch_of", with_fixed_noise)
    monkeypatch.setattr("sba_core.model.noise._LEAN", 1.0)  # no weights for the timesteps
    common = {"dataset": dataset, "caption_dropout": 0, "steps": 3}
    whole, parts = run(batch_size=4, **common), run(batch_size=3, accumulation=2, **common)
    assert parts.losses == pytest.approx(whole.losses, rel=1e-3)


def test_fp16_scales_the_loss_and_redoes_a_step_that_overflows(run, new_pipeline, tmp_path):
    picture(tmp_path / "one" / "a.png", (64, 64), caption="a red square")
    pipeline, scaled = new_pipeline(torch.float16), []

    def overflow_once(gradient):
        scaled.append(gradient.abs().max().item())
        return gradient * torch.inf if len(scaled) == 2 else gradient  # the first is the trial

    pipeline.unet.conv_out.register_forward_hook(
        lambda _, __, y: (y.requires_grad and y.register_hook(overflow_once) and None) or None
    )
    outcome = run(pipeline, read(tmp_path / "one"), steps=3)
    assert len(outcome.losses) == 3 < len(scaled) - 1
    assert min(scaled[1:]) > 1
    assert outcome.adapter.is_finite()
    assert outcome.adapter.lora_B[0].any()


def test_the_text_encoders_are_gone_before_the_first_step(new_pipeline):
    pipeline = new_pipeline()
    encoders = [weakref.ref(pipeline.components[n]) for n in ("text_encoder", "text_encoder_2")]
    backbone = DiffusersBackbone(pipeline, CPU)
    del pipeline
    assert backbone.free_memory() > 0
    assert [encoder() for encoder in encoders] == [None, None]


def test_the_unet_gets_each_pictures_own_sizes(run, pipeline, mixed):
    seen = set()

    def record(_, args, kwargs):
        if not torch.is_grad_enabled():
            return
        for sizes in kwargs["added_cond_kwargs"]["time_ids"].tolist():
            assert [8 * side for side in args[0].shape[2:]] == sizes[4:]
            seen.add(tuple(sizes))

    pipeline.unet.register_forward_pre_hook(record, with_kwargs=True)
    run(pipeline, steps=5)
    assert seen == {example.framing.size_conditioning for example in mixed.examples}
    assert len(seen) == 6


def test_the_rates_reach_the_optimizer(run):
    assert not run(lr_gate=0.0).adapter.gate_weight.any()
    assert run().adapter.gate_weight.any()
    assert not same_weights(run(warmup=0.0).adapter, run(warmup=1.0).adapter)
