import json
import weakref

import pytest
import torch
from diffusers import DDPMScheduler
from support import DATASET, HELD_OUT, picture, read, same_weights, unet_inputs
from torch.testing import assert_close

from sba_core import SBAError, UNetAdapter, load_adapter
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.optim import recipe
from sba_core.settings import AdapterSettings, TrainSettings
from sba_core.training import loop
from sba_core.training.objective import NoiseSchedule
from sba_core.training.run import train
from sba_core.training.step import Batch, noised

CPU = torch.device("cpu")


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
    def run(pipeline=None, dataset=mixed, validation=None, listener=lambda _: None, **settings):
        backbone = DiffusersBackbone(pipeline or new_pipeline(), CPU, "mini")
        start = UNetAdapter.create(backbone.unet, AdapterSettings(rank=4), seed=0)
        settings = TrainSettings(**{"steps": 4, "lr": 5e-3, "batch_size": 2, **settings})
        output = tmp_path / "out" / "a.safetensors"
        return train(backbone, start, dataset, settings, output, validation, listener)

    return run


@pytest.mark.parametrize(
    ("dtype", "optimizer"),
    [("float32", "adalite"), ("bfloat16", "adalite"), ("float32", "adamw")],
)
def test_held_out_loss_falls(run, new_pipeline, dtype, optimizer):
    dataset, held_out = read(DATASET), read(HELD_OUT)
    pipeline = new_pipeline(getattr(torch, dtype))
    outcome = run(pipeline, dataset, held_out, steps=40, optimizer=optimizer)
    before, after = outcome.validation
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

    monkeypatch.setattr(loop, "noised", with_fixed_noise)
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
        lambda _, __, y: y.register_hook(overflow_once) and None
    )
    outcome = run(pipeline, read(tmp_path / "one"), steps=3)
    assert len(outcome.losses) == 3 < len(scaled) - 1
    assert min(scaled) > 1
    assert outcome.adapter.is_finite()
    assert outcome.adapter.lora_B[0].any()


class Cancelled(BaseException):
    pass


def cancel_after_step_2(progress):
    if progress.loss is not None and progress.done == 2:
        raise Cancelled


def test_a_cancel_in_backward_keeps_the_last_whole_step(run, pipeline, tmp_path):
    with pytest.raises(Cancelled):
        run(listener=cancel_after_step_2, batch_size=1)

    # The first adapted block is recomputed last. After the trial, its eighth run ends step 3.
    calls, base = [], pipeline.unet(**unet_inputs()).sample

    def cancel_in_backward(*_):
        calls.append(1)
        if len(calls) == 8:
            raise Cancelled

    block = pipeline.unet.down_blocks[1].attentions[0].transformer_blocks[0]
    block.norm1.register_forward_hook(cancel_in_backward)
    with pytest.raises(Cancelled):
        run(pipeline, checkpointing="on", batch_size=1)

    between, within = sorted((tmp_path / "out").iterdir())
    assert between.name == "a_stopped_at_2.safetensors"
    assert same_weights(load_adapter(between), load_adapter(within))
    assert_close(pipeline.unet(**unet_inputs()).sample, base)
    assert not any("forward" in vars(module) for module in pipeline.unet.modules())


def test_nan_stops_the_run_and_keeps_the_last_good_step(run, pipeline, tmp_path):
    def poison(progress):
        if progress.loss is not None:
            pipeline.unet.conv_out.bias.data.fill_(torch.nan)

    with pytest.raises(SBAError, match="no longer a number at step 2"):
        run(pipeline, listener=poison)
    (kept,) = (tmp_path / "out").iterdir()
    assert load_adapter(kept).metadata["sba_steps"] == "1"


@pytest.mark.parametrize("optimizer", ["adalite", "adalite_published", "adamw"])
def test_a_nan_gradient_never_reaches_the_weights(run, pipeline, tmp_path, optimizer):
    def poison(_, __, y):
        y.register_hook(lambda gradient: gradient * torch.nan)

    def poison_after_step_2(progress):
        if progress.loss is not None and progress.done == 2:
            pipeline.unet.conv_out.register_forward_hook(poison)

    with pytest.raises(Cancelled):
        run(listener=cancel_after_step_2, optimizer=optimizer)
    with pytest.raises(SBAError, match="no longer a number at step 3"):
        run(pipeline, listener=poison_after_step_2, optimizer=optimizer)
    cancelled, poisoned = map(load_adapter, sorted((tmp_path / "out").iterdir()))
    assert same_weights(cancelled, poisoned)


def test_files_are_never_overwritten_and_hold_the_recipe(run):
    first, second = run(), run(steps=2)
    assert (first.path.name, second.path.name) == ("a.safetensors", "a_2.safetensors")
    metadata = load_adapter(first.path).metadata
    assert (metadata["sba_trigger"], metadata["sba_base_model"]) == ("zwx", "mini")
    assert json.loads(metadata["sba_recipe"])["steps"] == 4


def test_an_unwritable_output_is_said_before_any_work(run, tmp_path):
    (tmp_path / "out").touch()
    events = []
    with pytest.raises(SBAError, match="Cannot write"):
        run(listener=events.append)
    assert not events


def test_the_encoders_are_gone_before_the_first_step(new_pipeline):
    pipeline = new_pipeline()
    encoders = [weakref.ref(pipeline.components[n]) for n in ("vae", "text_encoder_2")]
    backbone = DiffusersBackbone(pipeline, CPU)
    del pipeline
    assert backbone.make_room() > 0
    assert [encoder() for encoder in encoders] == [None, None]


def test_the_unet_gets_each_pictures_own_sizes(run, pipeline, mixed):
    seen = set()

    def record(_, args, kwargs):
        for sizes in kwargs["added_cond_kwargs"]["time_ids"].tolist():
            assert [8 * side for side in args[0].shape[2:]] == sizes[4:]
            seen.add(tuple(sizes))

    pipeline.unet.register_forward_pre_hook(record, with_kwargs=True)
    run(pipeline, steps=5)
    assert seen == {example.framing.size_conditioning for example in mixed.examples}
    assert len(seen) == 6


def test_the_rates_rise_then_fall_and_reach_the_optimizer(run):
    settings = TrainSettings(steps=6, warmup=1 / 3)
    factors = [recipe.rate_factor(done, settings) for done in range(6)]
    assert factors == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert not run(lr_gate=0.0).adapter.gate_weight.any()
    assert run().adapter.gate_weight.any()
    assert not same_weights(run(warmup=0.0).adapter, run(warmup=1.0).adapter)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_the_objective_is_diffusers(prediction):
    theirs = DDPMScheduler(beta_schedule="scaled_linear")
    x0, noise, t = torch.randn(3, 4, 2, 2), torch.randn(3, 4, 2, 2), torch.tensor([0, 400, 999])
    ours = NoiseSchedule.checked(prediction, theirs.alphas_cumprod, 4)
    target = noise if prediction == "epsilon" else theirs.get_velocity(x0, noise, t)
    assert_close(ours.noisy_and_target(x0, noise, t), (theirs.add_noise(x0, noise, t), target))
