"""Validation, previews, the number of steps, and what a file says about itself."""

import base64
import getpass
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from support import (
    CPU,
    DATASET,
    HELD_OUT,
    MINI,
    at_step,
    fit,
    load_in_comfyui,
    messages,
    random_adapter,
    read,
    same_weights,
    samples_of,
    texture,
)

from harness.inprocess import import_from_pack
from sba_core import SBAError, apply_adapter, load_adapter
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.model.backbone import Sampling
from sba_core.model.hashing import fingerprint
from sba_core.settings import ModelSettings, TrainSettings, WatchSettings
from sba_core.training.job import with_steps
from sba_core.training.reports import binned, smoothed
from sba_core.training.samples import Item
from sba_core.training.validation import Validator, hold_out


@pytest.fixture
def run(new_pipeline, tmp_path):
    def run(dataset=None, pipeline=None, **settings):
        backbone = DiffusersBackbone(pipeline or new_pipeline(), CPU, "mini")
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return fit(backbone, dataset or read(DATASET, trigger="zwx"), tmp_path / "out", **settings)

    return run


def textures(folder, seeds):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        texture((64, 64), seed).save(folder / f"{seed}.png")


def test_validation_has_fixed_noise_and_watching_changes_no_weight(run):
    frozen = run(lr=0.0, lr_gate=0.0, validate_every=1)
    assert len(frozen.validation) == 5 and len(set(frozen.validation.values())) == 1
    assert len(set(frozen.losses)) == 4
    watch = {"validate_every": 1, "save_every": 1, "keep_every": 1, "preview_every": 1}
    watched = run(ema=0.5, preview_prompts="a", preview_steps=1, **watch)
    assert same_weights(watched.adapter, run(ema=0.5).adapter)


def test_the_best_is_kept_beside_the_last_and_copies_on_request(run, tmp_path):
    wild = {"steps": 12, "lr": 0.2, "lr_schedule": "constant", "warmup": 1.0}
    outcome = run(validation=read(HELD_OUT), validate_every=1, keep_every=1, **wild)
    best = min(range(1, 13), key=outcome.validation.get)
    assert best < 12 and outcome.best.name == "a_best.safetensors"
    assert f"at step {best}, saved as a_best" in outcome.summary
    copy = load_adapter(tmp_path / "out" / f"a_step_{best}.safetensors")
    assert same_weights(load_adapter(outcome.best), copy)
    assert load_adapter(outcome.best).metadata["sba_steps"] == str(best)
    assert len(list(tmp_path.glob("out/a_step_*"))) == 11


def test_a_failed_run_leaves_its_best_adapter_too(run, tmp_path):
    def fail():
        raise SBAError("Failed.")

    wild = {"steps": 12, "lr": 0.2, "lr_schedule": "constant", "warmup": 1.0}
    with pytest.raises(SBAError, match="The best so far is a_best_at_"):
        run(listener=at_step(12, fail), validate_every=1, **wild)
    assert len(list(tmp_path.glob("out/a_best_at_*"))) == 1


def test_pictures_are_held_out_only_where_they_can_be_spared(run, tmp_path):
    textures(folder := tmp_path / "data", range(39))
    textures(folder / "rare", range(100, 105))
    assert hold_out(read(folder))[1] is None
    textures(folder, [39])
    kept, held = hold_out(read(folder))
    names = {example.name for example in held.examples}
    assert (len(kept.examples), len(names)) == (43, 2)
    assert not names & {example.name for example in kept.examples}

    outcome = run(read(folder), steps=1)
    assert all(name in outcome.notes[0] for name in names)
    assert "on held-out pictures" in outcome.summary
    assert "on some training pictures" in run(read(folder), steps=1, hold_out=False).summary

    textures(folder, range(40, 300))
    names = {example.name for example in hold_out(read(folder))[1].examples}
    for name in names:
        shutil.copy(folder / name, folder / f"copy of {name}")
    again = {
        example.name.removeprefix("copy of ") for example in hold_out(read(folder))[1].examples
    }
    assert len(names) == len(again) == 8 and not names & again


@pytest.mark.parametrize("steps", [400, 1000, 4000, 50_000])
@pytest.mark.parametrize(("pictures", "size", "use_all"), [(1, 1, 0), (16, 4, 0), (8, 1, 1)])
def test_validation_takes_few_calls_over_the_whole_range(pipeline, steps, pictures, size, use_all):
    backbone, seen = DiffusersBackbone(pipeline, CPU), []
    items = list(map(Item.holding, samples_of(backbone, read(DATASET))[:pictures]))
    backbone.predict = lambda noisy, t, *_: seen.append(t) or noisy
    validator = Validator(
        backbone, items, TrainSettings(steps=steps, min_timestep=200), size, use_all
    )
    validator.loss()
    rounds = 1 + -(-steps // validator.interval)
    assert len(seen) * rounds <= 0.04 * steps
    timesteps = torch.cat(seen).sort().values
    assert timesteps.diff().float().std() < 1
    assert timesteps.float().mean() == pytest.approx(600, abs=1)


def test_steps_follow_from_the_dataset_unless_set():
    dataset = read(DATASET)

    def steps(pictures, others=0, **settings):
        one = dataset.examples[:1]
        sized = replace(dataset, examples=one * pictures, regularisation=one * others)
        return with_steps(TrainSettings(**settings), sized).steps

    assert [steps(n) for n in (5, 25, 100, 1000, 100_000)] == [900, 2000, 4000, 12_650, 200_000]
    assert (steps(25, batch_size=2, accumulation=2), steps(25, others=1)) == (500, 4000)
    assert steps(25, steps=7) == 7


@pytest.mark.parametrize("v_prediction", [False, True])
def test_both_hosts_paint_the_same_picture(tmp_path, unet, v_prediction):
    folder = shutil.copytree(MINI, tmp_path / "model")
    if v_prediction:
        file = folder / "scheduler" / "scheduler_config.json"
        changes = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
        file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))
    build = import_from_pack("nodes.host.backbone").ComfyBackbone
    backbones = (
        build(*load_in_comfyui(folder=folder)),
        DiffusersBackbone.load(folder, ModelSettings("fp32")),
    )

    def sample_image(backbone, adapter):
        texts = map(backbone.encode_prompt, ("a red circle", ""))
        return backbone.sample_image(
            adapter, *texts, Sampling((128, 64), 3, 7, 3.0), lambda: None
        ).cpu()

    ours, theirs = (sample_image(backbone, random_adapter(unet)) for backbone in backbones)
    assert (
        (ours - theirs).abs().max()
        < 1 / 255
        < 0.05
        < (ours - sample_image(backbones[0], None)).abs().max()
    )
    assert fingerprint(backbones[0].unet) == fingerprint(backbones[1].unet)


def test_the_commands_previews_begin_with_the_base_and_end_with_the_saved_file(run, new_pipeline):
    outcome = run(preview_prompts="zwx circle", preview_steps=2, preview_size=64, steps=8)
    files = sorted(outcome.path.parent.glob("*/preview_*"))
    assert [int(file.name.split("_")[1]) for file in files] == [0, 2, 4, 6, 8]
    pipeline = new_pipeline()
    backbone = DiffusersBackbone(pipeline, CPU)
    texts = [backbone.encode_prompt(text) for text in ("zwx circle", "")]
    for file in (files[0], files[-1]):
        pixels = backbone.sample_image(None, *texts, Sampling((64, 64), 0, 2, 7.0), lambda: None)
        assert np.array_equal((pixels * 255).byte(), Image.open(file))
        apply_adapter(pipeline.unet, load_adapter(outcome.path))


def test_a_preview_that_runs_out_of_memory_does_not_end_the_run(run, pipeline):
    def run_out(*_):
        raise torch.OutOfMemoryError

    pipeline.vae.decoder.register_forward_pre_hook(run_out)
    events = []
    outcome = run(pipeline=pipeline, listener=events.append, preview_prompts="a", preview_steps=1)
    assert len(outcome.losses) == 4
    assert any("Lower preview_size" in text for text in messages(events))


def test_too_many_prompts_are_refused():
    with pytest.raises(SBAError, match="at most 16 lines"):
        WatchSettings("a\n" * 17)


def test_the_metadata_says_what_it_is_and_names_no_place_or_person(run, tmp_path):
    outcome = run(preview_prompts="secret words", preview_steps=1)
    with safe_open(outcome.path, "pt") as file:
        metadata = file.metadata()
    kind, _, data = metadata.pop("modelspec.thumbnail").partition(",")
    thumbnail = Image.open(io.BytesIO(base64.b64decode(data)))
    preview = Image.open(max(outcome.path.parent.glob("*/preview_*")))
    assert kind == "data:image/jpeg;base64"
    assert np.abs(np.array(thumbnail, int) - np.array(preview)).mean() < 5
    assert (
        metadata.items()
        >= {
            "modelspec.sai_model_spec": "1.0.1",
            "modelspec.architecture": "stable-diffusion-xl-v1-base/sba",
            "modelspec.title": "a",
            "modelspec.resolution": "128x128",
            "modelspec.prediction_type": "epsilon",
            "modelspec.trigger_phrase": "zwx",
            "sba_trigger": "zwx",
            "sba_base_model": "mini",
            "sba_steps": "4",
        }.items()
    )
    assert json.loads(metadata["sba_recipe"]).items() >= {"steps": 4, "resolution": 1024}.items()
    for private in (str(tmp_path), DATASET.parent.as_posix(), getpass.getuser(), "secret"):
        assert private not in json.dumps(metadata)
    assert "modelspec.thumbnail" in run().adapter.metadata


def test_a_models_fingerprint_ignores_its_format_and_sees_a_fine_tune(new_pipeline):
    def of(dtype, change=0.0):
        pipeline = new_pipeline(dtype)
        for p in pipeline.unet.parameters():
            p.data += change * p.std().nan_to_num() * torch.randn_like(p) if change else -0.0
        return fingerprint(DiffusersBackbone(pipeline, CPU).unet)

    assert of(torch.float32) == of(torch.bfloat16) == of(torch.float16) != of(torch.float32, 0.001)


def test_a_curve_of_any_length_is_thinned_to_its_means():
    assert binned([], 4) == smoothed({}) == {}
    assert binned([1.0, 3.0, 5.0, 7.0, 9.0], 3) == {2: 2.0, 4: 6.0, 5: 9.0}
    means = binned([float(step % 2) for step in range(100_000)], 120)
    assert len(means) == 120 and max(means) == 100_000
    assert list(smoothed(means).values()) == pytest.approx([0.5] * 120)
