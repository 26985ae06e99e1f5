"""Stopping a run in every way, and going on."""

import errno
import json
import os
import shutil
from random import Random

import pytest
import torch
from runs import assert_same, states
from safetensors.torch import save_file
from support import (
    Cancelled,
    at_step,
    fit,
    is_step,
    load_in_comfyui,
    messages,
    random_adapter,
    read,
    same_weights,
    unet_inputs,
)
from torch.testing import assert_close

from harness.inprocess import import_comfyui, import_from_pack
from sba_core import Adalite, SBAError, UNetAdapter, load_adapter
from sba_core.settings import AdapterSettings, TrainSettings
from sba_core.training import checkpoint
from sba_core.training.resume_key import resume_key_of
from sba_core.training.state_file import read_run_header


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "adamw", "lr_schedule": "cosine", "accumulation": 2, "ema": 0.9},
        {"optimizer": "adalite_published", "noise_offset": 0.1, "min_snr": 5.0},
        {"precision": "8", "compile": "off", "lr": 0.3},
    ],
)
def test_2_and_2_and_2_steps_equal_6_even_from_a_renamed_state(run, stop, out, tmp_path, settings):
    stop(2, **settings)
    stop(4, **settings)
    older, newer = states(out)
    newer.rename(newer.with_name("step_1.sba-run"))
    older.rename(older.with_name("step_99.sba-run")).parent.rename(out / "renamed")
    resumed = run(into=out.rename(tmp_path / "moved"), **settings)
    assert "Resuming from step 4" in resumed.notes
    assert_same(resumed, run(**settings))
    assert len(states(tmp_path / "moved")) == 2  # the user's own, now


def test_a_users_backup_of_states_is_never_deleted(run, stop, out, monkeypatch):
    monkeypatch.setattr(checkpoint, "KEPT_RUNS", 1)
    for seed in (2, 1, 0):
        stop(2, seed=seed)
        (backup := out / f"backup {seed}").mkdir()
        for path in out.glob("a_run_*/*.sba-run"):
            shutil.copy(path, backup / f"{path.parent.name}.sba-run")
    before = sorted(out.glob("backup*/*"))
    assert "Resuming from step 2" in run(save_every=1).notes
    assert sorted(out.glob("backup*/*")) == before


def test_fp16_resumes_with_its_loss_scale_and_its_skipped_batch(run, stop, new_pipeline, tmp_path):
    def overflowing():
        def overflow(gradient):  # until the scale has been halved, and then never again
            return gradient * torch.inf if gradient.abs().max() > 400 else gradient

        pipeline = new_pipeline(torch.float16)
        pipeline.unet.conv_out.register_forward_hook(
            lambda _, __, y: (y.requires_grad and y.register_hook(overflow) and None) or None
        )
        return pipeline

    options = {"steps": 3, "batch_size": 1}
    whole = run(pipeline=overflowing(), into=tmp_path / "whole", **options)
    assert (
        whole.losses != run(pipeline=new_pipeline(torch.float16), into=tmp_path, **options).losses
    )
    stop(2, pipeline=overflowing(), **options)
    assert_same(run(pipeline=overflowing(), **options), whole)


def test_a_cancel_at_any_report_continues_to_the_same_result(run, tmp_path):
    options = {"ema": 0.5, "preview_prompts": "a", "preview_steps": 1, "preview_every": 4}
    events, rng = [], Random(0)
    whole = run(events.append, into=tmp_path / "whole", keep_every=2, **options)
    for attempt in range(100):
        left = [rng.randrange(len(events) // 3, 2 * len(events) // 3)]

        def cancel(_, left=left):
            left[0] -= 1
            if left[0] == 0:
                raise Cancelled

        try:
            resumed = run(cancel, keep_every=2, **options)
        except Cancelled:
            continue
        assert attempt > 1
        break
    assert_same(resumed, whole)
    assert resumed.previews.tobytes() == whole.previews.tobytes()
    assert len(list(resumed.path.parent.glob("a_step_*"))) == 2


def test_a_cancel_in_backward_keeps_the_last_whole_step_and_the_model(run, pipeline, tmp_path):
    base, armed = pipeline.unet(**unet_inputs()).sample, []

    def cancel_when_recomputed(*_):
        if armed and torch._C._current_graph_task_id() != -1:
            raise Cancelled

    block = pipeline.unet.down_blocks[1].attentions[0].transformer_blocks[0]
    hook = block.norm1.register_forward_hook(cancel_when_recomputed)
    with pytest.raises(Cancelled):
        run(at_step(2, lambda: armed.append(1)), pipeline, checkpointing="on")
    hook.remove()
    assert_close(pipeline.unet(**unet_inputs()).sample, base)
    assert not any("forward" in vars(module) for module in pipeline.unet.modules())
    resumed = run()
    assert "Resuming from step 2" in resumed.notes
    assert_same(resumed, run(into=tmp_path / "whole"))


def test_a_half_made_update_is_never_saved(run, out, tmp_path, monkeypatch):
    update, calls = Adalite._update, []
    error = Cancelled

    def fail_half_way(*args):
        calls.append(1)
        if len(calls) == 3:
            raise error
        update(*args)

    def arm():
        monkeypatch.setattr(Adalite, "_update", fail_half_way)

    whole = run(into=tmp_path / "whole")
    with pytest.raises(Cancelled):
        run(at_step(3, arm), save_every=2)
    assert not list(out.glob("*_at_[34].safetensors"))
    assert_same(run(checkpointing="on"), whole)

    monkeypatch.undo()
    error, calls = torch.OutOfMemoryError, []
    assert_same(run(at_step(3, arm), into=tmp_path / "goes on", save_every=2), whole)
    assert len(calls) > 3


def test_a_change_starts_a_new_run_says_so_and_leaves_the_old_one(
    run, stop, new_pipeline, folder, out, unet
):
    def differing(**options):
        events = []
        with pytest.raises(Cancelled):
            run(lambda progress: events.append(progress) or at_step(1)(progress), **options)
        notes = messages(events)
        assert not any("Resuming" in note for note in notes)
        for path in set(states(out)) - {kept}:
            path.unlink()
        return next(note for note in notes if "new run" in note).split(": ")[1].split(".")[0]

    def changed(part):
        pipeline = new_pipeline()
        next(pipeline.components[part].parameters()).data.flatten()[0] += 1e-3
        return pipeline

    stop(3)
    (kept,) = states(out)
    assert differing(lr=1e-3, steps=5) == "steps, lr"
    assert differing(start=random_adapter(unet)) == "adapter"
    assert differing(validation=read(folder)) == "validation"
    for part, name in {"unet": "model", "vae": "VAE", "text_encoder": "CLIP"}.items():
        assert differing(pipeline=changed(part)) == name
    for path in (folder / "1.txt", folder / "1.png"):
        before = path.read_bytes()
        shutil.copy(path.with_stem("2"), path)
        assert differing() == "dataset"
        path.write_bytes(before)
    assert "Resuming from step 3" in run(memory_limit=9.0, preview_prompts="a", save_every=1).notes


def test_old_states_are_pruned(stop, out, monkeypatch):
    stop(5, save_every=1)
    assert [read_run_header(path).step for path in states(out)] == [4, 5]
    monkeypatch.setattr(checkpoint, "KEPT_RUNS", 1)
    stop(1, seed=1)
    stop(1, seed=2)
    assert sorted(read_run_header(path).resume_key["seed"] for path in states(out)) == [1, 2]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data.replace(b'\\"step\\": 4', b'\\"step\\": 5'),
        lambda data: b"",
    ],
)
def test_a_damaged_state_is_named_and_the_one_before_it_is_used(run, stop, out, tmp_path, damage):
    stop(4, save_every=3)
    (newest := states(out)[-1]).write_bytes(damage(newest.read_bytes()))
    resumed = run()
    assert "Resuming from step 3" in resumed.notes
    assert "step_4.sba-run is damaged" in " ".join(resumed.notes)
    assert_same(resumed, run(into=tmp_path / "whole"))


def test_a_state_of_a_newer_format_or_a_strangers_making_is_named_and_kept(run, out):
    (other := out / "a_run_other").mkdir(parents=True)
    save_file({}, other / "new.sba-run", {"sba_run_format": "2"})
    header = json.dumps({"name": "a", "stem": 1, "step": "x", "recipe": []})
    save_file({}, other / "odd.sba-run", {"sba_run_format": "1", "run": header, "checksum": ""})
    said = " ".join(run(steps=1).notes)
    assert "new.sba-run is in run format '2'; update" in said and "odd.sba-run is damaged" in said
    assert len(states(out)) == 2


def test_the_same_run_cannot_be_trained_twice_at_once(run):
    def second():
        with pytest.raises(SBAError, match="by another program"):
            run()

    assert len(run(at_step(2, second)).losses) == 6


def test_files_are_never_overwritten(run, out):
    first = run(steps=1)
    before = first.path.read_bytes()
    with pytest.raises(SBAError, match=r"a\.safetensors exists already"):
        run(steps=2)
    late = at_step(2, lambda: (out / "b.safetensors").write_text("precious"))
    assert run(late, file="b.safetensors").path.name == "b_2.safetensors"
    assert (out / "b.safetensors").read_text() == "precious"
    assert first.path.read_bytes() == before


@pytest.mark.parametrize("optimizer", ["adalite", "adalite_published", "adamw"])
@pytest.mark.parametrize("where", ["loss", "gradient"])
def test_nan_stops_the_run_and_keeps_the_last_good_step(
    run, stop, pipeline, out, tmp_path, optimizer, where
):
    def poison(_, __, y):
        if y.requires_grad and where == "gradient":
            y.register_hook(lambda gradient: gradient * torch.nan)
        return y * torch.nan if y.requires_grad and where == "loss" else y

    stop(2, into=tmp_path / "good", optimizer=optimizer)
    listener = at_step(2, lambda: pipeline.unet.conv_out.register_forward_hook(poison))
    with pytest.raises(SBAError, match=r"number at step 3\. Lower the learning.*from step 2"):
        run(listener, pipeline, optimizer=optimizer)
    kept = (load_adapter(f / "a_stopped_at_2.safetensors") for f in (out, tmp_path / "good"))
    assert same_weights(*kept)
    assert not (out / "a.safetensors").exists()


@pytest.mark.parametrize(
    ("number", "remedy"), [(errno.ENOSPC, "Make room"), (errno.EACCES, "Make it writable")]
)
@pytest.mark.parametrize("step", [3, 6])
def test_a_disk_that_fails_keeps_the_last_state(
    run, out, tmp_path, monkeypatch, number, remedy, step
):
    def fail(_):
        raise OSError(number, os.strerror(number))

    saved = step - 1 - (step - 1) % 2
    with pytest.raises(SBAError, match=rf"{os.strerror(number)}\. {remedy}.*from step {saved}\.$"):
        run(at_step(step, lambda: monkeypatch.setattr(os, "fsync", fail)), save_every=2)
    monkeypatch.undo()
    assert not [*out.rglob("*partial"), *out.glob("*.safetensors")]
    assert_same(run(), run(into=tmp_path / "whole"))


def test_what_can_be_known_is_said_before_any_work(run, out, monkeypatch):
    events, usage = [], shutil.disk_usage(out.parent)
    out.touch()
    with pytest.raises(SBAError, match="Cannot write"):
        run(events.append)
    out.unlink()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**5))
    with pytest.raises(SBAError, match=r"needs .* GB .* 0.0001 GB is free"):
        run(events.append)
    assert not events and not list(out.iterdir())


def test_in_comfyui_a_changed_lora_is_another_run_and_a_sampling_patch_is_not(folder, out):
    comfy, build = import_comfyui(), import_from_pack("nodes.host.backbone").ComfyBackbone
    layer = "unet.up_blocks.1.attentions.1.proj_out"
    lora = {
        f"{layer}.lora_B.weight": torch.ones(64, 2),
        f"{layer}.lora_A.weight": torch.ones(2, 64),
    }

    @torch.inference_mode()
    def key(strength, patched=False):
        model, clip, vae = load_in_comfyui()
        model, _ = comfy.sd.load_lora_for_models(model, None, lora, strength, 0)
        model.add_object_patch("model_sampling", model.get_model_object("model_sampling"))
        if patched:
            model.set_model_output_block_patch(lambda h, skip, _: (h, skip))
            comfy.model_management.load_models_gpu(
                [model]
            )  # which writes the LoRA into the weights
        backbone = build(model, clip, vae)
        start = UNetAdapter.create(backbone.unet, AdapterSettings(), seed=0)
        return resume_key_of(
            backbone, start, TrainSettings(), dataset=read(folder), validation=None
        )

    assert key(0.5) == key(0.5, patched=True) != key(1.0)


def test_a_copy_of_the_runs_folder_or_of_a_state_in_it_is_never_pruned(run, stop, out):
    stop(2)
    (state,) = states(out)
    own = state.parent
    copies = [shutil.copy(state, state.with_stem("step_2 - Copy"))]
    for name in (f"backup_{own.name}", f"{own.name} - Copy", "a_run_0123abcd"):
        copies.append(shutil.copytree(own, out / name) / state.name)
    assert "Resuming from step 2" in run(save_every=1).notes
    assert all(path.exists() for path in copies) and not state.exists()


@pytest.mark.parametrize("known", ["when saved", "when resumed", "both"])
def test_a_new_key_in_the_optimizers_state_does_not_keep_a_run_from_resuming(
    run, stop, tmp_path, monkeypatch, known
):
    update = Adalite._update

    def with_more_state(self, p, group):
        update(self, p, group)
        state = self.state[p]
        state["calls"], state["peak"] = state.get("calls", 0) + 1, p.detach().abs().amax(0)

    whole = run(into=tmp_path / "whole")
    monkeypatch.setattr(Adalite, "_update", update if known == "when resumed" else with_more_state)
    stop(3)
    monkeypatch.setattr(Adalite, "_update", update if known == "when saved" else with_more_state)
    resumed = run()
    assert "Resuming from step 3" in resumed.notes
    assert_same(resumed, whole)


def test_a_state_that_cannot_be_read_is_neither_written_over_nor_deleted(run, stop, out):
    stop(2)
    (state,) = states(out)
    state.write_bytes(damaged := state.read_bytes()[:-9])
    stop(3, save_every=1)
    assert "Resuming from step 3" in run(save_every=1).notes
    assert states(out) == [state] and state.read_bytes() == damaged


def test_raising_steps_goes_on_to_the_new_end_with_comparable_losses(run, stop, out):
    stop(3, steps=4, validate_every=0)
    stop(5, steps=900, validate_every=0)
    seen = []
    with pytest.raises(Cancelled):
        run(lambda event: seen.append(event) or at_step(7)(event), steps=1000, lr=5e-3)
    assert "Resuming from step 5" in messages(seen) and seen[-2].total == 1000
    assert len(list(out.glob("a_run_*"))) == 1
    assert {read_run_header(path).first_steps for path in states(out)} == {4}


def test_a_raised_run_finishes_and_a_lowered_one_leaves_the_state_alone(run, stop, out):
    stop(3)
    short = run(steps=4, file="a_1.safetensors", name="a")
    assert "differs in: steps" in " ".join(short.notes) and len(states(out)) == 1
    raised = run(steps=8)
    assert "Resuming from step 3" in raised.notes and len(raised.losses) == 8
    assert not states(out)
    assert run(steps=8, reused=True).losses == raised.losses


def test_a_stopped_file_copied_to_the_output_is_no_finished_result(run, stop, out, tmp_path):
    stop(2)
    before = shutil.copy(out / "a_stopped_at_2.safetensors", out / "a.safetensors").read_bytes()
    resumed = run()
    assert "Resuming from step 2" in resumed.notes and resumed.path.name == "a_2.safetensors"
    assert_same(resumed, run(into=tmp_path / "whole"))
    assert (out / "a.safetensors").read_bytes() == before


def test_a_run_resumes_beside_the_result_of_another_with_its_name(run, stop, folder, tmp_path):
    stop(2)
    caption = (folder / "1.txt").read_text()
    (folder / "1.txt").write_text("edited")
    before = (other := run().path).read_bytes()
    (folder / "1.txt").write_text(caption)
    resumed = run()
    assert "a.safetensors is not this run's result" in resumed.notes[0]
    assert_same(resumed, run(into=tmp_path / "whole"))
    assert other.read_bytes() == before
    assert run(reused=True).path == resumed.path != other


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_in_comfyui_a_change_inside_a_bypass_lora_is_seen_and_using_it_is_none(folder, out, dtype):
    comfy, build = import_comfyui(), import_from_pack("nodes.host.backbone").ComfyBackbone
    loaded, layer = load_in_comfyui(dtype), "unet.up_blocks.1.attentions.1.proj_out"

    def backbone(size=0.011, strength=1.0):
        up, down = torch.full((64, 2), size), torch.full((2, 64), 0.013)
        lora = {f"{layer}.lora_B.weight": up, f"{layer}.lora_A.weight": down}
        with torch.inference_mode():
            model, _ = comfy.sd.load_bypass_lora_for_models(loaded[0], None, lora, strength, 0)
        return lambda: build(model, *loaded[1:])

    def notes(new):
        seen = []
        with pytest.raises(Cancelled):
            fit(
                new(),
                read(folder),
                out,
                lambda event: seen.append(event) or (is_step(event) and cancel()),
            )
        return " ".join(messages(seen))

    def cancel():
        raise Cancelled

    notes(first := backbone())
    assert "Resuming from step 1" in notes(first)
    assert "Resuming from step 2" in notes(backbone())
    for changed in (backbone(size=0.02), backbone(strength=0.5)):
        assert "differs in: bypass LoRAs." in notes(changed)
