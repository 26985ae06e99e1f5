"""What a run writes and claims, also when the disk fails it or it has finished before."""

import base64
import errno
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from runs import states
from support import (
    CPU,
    DATASET,
    Cancelled,
    at_step,
    contents,
    fit,
    is_step,
    messages,
    random_adapter,
    read,
    same_weights,
)

from sba_core import SBAError, load_adapter, save_adapter
from sba_core.cli import main
from sba_core.diffusers.backbone import DiffusersBackbone

PREVIEWS = {"preview_prompts": "a", "preview_steps": 1, "preview_every": 2, "preview_size": 64}
WILD = {"steps": 12, "lr": 0.2, "lr_schedule": "constant", "warmup": 1.0}


def warnings_in(notes):
    return [note for note in notes if note.startswith("Warning")]


@pytest.mark.parametrize("what", ["the run's folder", "the whole output", "a file in its place"])
@pytest.mark.parametrize("steps", [[3], [6], range(1, 7)], ids=["once", "last", "always"])
def test_the_adapter_is_saved_whatever_happens_to_the_folders(run, out, what, steps):
    if os.name == "nt":
        pytest.skip("Windows does not delete a folder while its lock is held")

    def delete(event):
        if is_step(event) and event.done in steps:
            for path in [out] if what == "the whole output" else list(out.glob("a_run_*")):
                shutil.rmtree(path, ignore_errors=True)
                if what == "a file in its place":
                    path.touch()

    result = run(delete, save_every=1, **PREVIEWS)
    assert "modelspec.thumbnail" in load_adapter(result.path).metadata
    assert len(result.losses) == 6
    if what == "a file in its place":
        assert warnings_in(result.notes) and "loss.csv" not in result.summary
    else:
        assert len(next(out.glob("*/loss.csv")).read_text().splitlines()) == 8


@pytest.fixture
def disk(monkeypatch, out):
    """Give the output folder a size, past which writing fails as on a full disk."""

    def limit(size):
        def free():
            return size - sum(path.stat().st_size for path in out.rglob("*") if path.is_file())

        def fsync(_):
            if free() < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free()))
        monkeypatch.setattr(os, "fsync", fsync)

    usage = shutil.disk_usage(out.parent)
    return limit


@pytest.mark.parametrize("adapters", [1.1, 2.5, 3.5])
def test_a_nearly_full_disk_gets_the_adapter_and_a_warning(run, disk, tmp_path, adapters):
    whole = run(into=tmp_path / "whole")
    disk(adapters * whole.path.stat().st_size)
    result = run(save_every=1, keep_every=1)
    assert same_weights(load_adapter(result.path), whole.adapter)
    first, *later = warnings_in(result.notes)
    assert "would write about" in first and 1 <= len(later) <= 3


def test_a_stop_on_a_nearly_full_disk_keeps_the_adapter(run, disk, out, tmp_path):
    disk(1.2 * run(into=tmp_path / "whole").path.stat().st_size)
    events = []
    with pytest.raises(Cancelled):
        run(lambda event: events.append(event) or at_step(3)(event))
    assert load_adapter(out / "a_stopped_at_3.safetensors") and not states(out)
    said = " ".join(messages(events))
    assert (
        "Warning: the state" in said and "Make room" in said and "continues from step" not in said
    )


def test_a_state_that_is_held_for_good_does_not_end_the_run(run, monkeypatch):
    replace = Path.replace

    def held(source, target):
        if target.suffix == ".sba-run":
            raise PermissionError(errno.EACCES, "Permission denied")
        return replace(source, target)

    monkeypatch.setattr("sba_core.files.time.sleep", lambda _: None)
    monkeypatch.setattr(Path, "replace", held)
    result = run(save_every=1)
    assert result.path.exists() and len(warnings_in(result.notes)) == 1


@pytest.mark.parametrize(
    ("options", "claim"),
    [
        ({"lr": 0.5, "validate_every": 0}, "Worse than the base model: lower lr"),
        ({"lr": 0.0, "lr_gate": 0.0}, "nothing was learned"),
        ({"lr": 1e-8}, "nothing was learned"),
        ({"validate_every": 0}, None),
        ({"validate_every": 3}, "The last step was also the best of the 2 that were validated"),
    ],
)
def test_the_summary_claims_what_the_losses_show_and_no_more(run, out, options, claim):
    result = run(**options)
    *claims, _ = result.summary.splitlines()[3:]
    assert len(claims) == bool(claim) and all(claim in line for line in claims)
    assert result.best == result.path and not list(out.glob("*best*"))


def test_a_further_run_is_compared_with_its_start(run, unet):
    summary = run(start=random_adapter(unet), lr=0.5, lr_gate=0.5).summary
    assert "Worse than the adapter that it began from" in summary


def thumbnail(path):
    if text := load_adapter(path).metadata.get("modelspec.thumbnail"):
        return np.array(Image.open(io.BytesIO(base64.b64decode(text.partition(",")[2]))), int)


def test_every_previewed_step_is_validated_and_kept_with_its_own_picture(run, out, tmp_path):
    result = run(validate_every=0, keep_every=3, lr=0.02, **PREVIEWS)
    assert set(result.validation) == {0, 2, 4, 6}
    previews = {int(p.name.split("_")[1]): np.array(Image.open(p)) for p in out.glob("*/preview_*")}
    for step, path in {2: out / "a_step_2", 4: out / "a_step_4", 6: out / "a"}.items():
        own = thumbnail(path.with_suffix(".safetensors"))
        assert min(previews, key=lambda at: abs(previews[at] - own).mean()) == step
    assert thumbnail(out / "a_step_3.safetensors") is None


def test_the_best_step_has_its_own_picture_and_a_cancel_keeps_it_too(new_pipeline, tmp_path):
    def run(*listener):
        backbone = DiffusersBackbone(new_pipeline(), CPU)
        return fit(backbone, read(DATASET), tmp_path, *listener, validate_every=1, **WILD)

    with pytest.raises(Cancelled):
        run(at_step(12))
    (kept,) = tmp_path.glob("a_best_at_*")
    result = run()
    assert same_weights(load_adapter(kept), load_adapter(result.best))
    assert abs(thumbnail(result.best) - thumbnail(result.path)).mean() > 5


def test_a_finished_run_is_neither_trained_nor_touched_again(run, out):
    first, events = run(**PREVIEWS), []
    before = contents(out)
    again = run(events.append, reused=True, checkpointing="on", **PREVIEWS)
    assert not any(map(is_step, events)) and contents(out) == before
    assert same_weights(first.adapter, again.adapter)
    assert (again.losses, again.validation) == (first.losses, first.validation)
    assert again.previews.tobytes() == first.previews.tobytes()


def test_new_preview_prompts_are_sampled_from_the_finished_file(run, out):
    run()
    run(reused=True, **PREVIEWS)
    assert len(list(out.glob("*/preview_*"))) == 3  # with the thumbnail's


@pytest.mark.parametrize("change", [{"keep_every": 2}, {"precision": "8"}, {"validate_every": 2}])
def test_a_setting_that_only_training_can_carry_out_is_not_ignored(run, change):
    run()
    with pytest.raises(SBAError, match=f"but with another {next(iter(change))}"):
        run(**change)
    assert run(file="a_7.safetensors", name="a", compile="off", **change).path.stem == "a_7"


def test_neither_a_damaged_result_nor_a_saved_copy_counts_as_finished(run, out):
    first = run(file="a_1.safetensors", name="a")
    save_adapter(load_adapter(first.path), out / "a_2.safetensors")
    first.path.write_bytes(first.path.read_bytes()[:-400] + bytes(400))
    assert run(file="a_3.safetensors", name="a").path.stem == "a_3"


@pytest.mark.parametrize("locked", [True, False])
def test_changing_the_lock_of_a_finished_run_is_refused_and_its_remedy_works(
    new_pipeline, tmp_path, locked
):
    def run(**options):
        backbone = DiffusersBackbone(new_pipeline(), CPU)
        return fit(backbone, read(DATASET, trigger="zwx"), tmp_path, steps=1, **options)

    first = run(lock_to_trigger=locked)
    wanted, new = "off" if locked else "on", tmp_path / "new.safetensors"
    with pytest.raises(SBAError, match=f"sba edit a.safetensors --lock {wanted} --output"):
        run(lock_to_trigger=not locked)
    assert main(["edit", str(first.path), "--lock", wanted, "--output", str(new)]) == 0
    changed = load_adapter(new)
    assert same_weights(changed, first.adapter) and bool(changed.lock) != locked
    assert changed.metadata["modelspec.thumbnail"] == first.adapter.metadata["modelspec.thumbnail"]
