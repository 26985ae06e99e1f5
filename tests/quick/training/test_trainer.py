"""One Trainer for a whole run: its state, and going on when memory runs out."""

from collections import Counter

import pytest
import torch
from runs import assert_same
from support import (
    CPU,
    DATASET,
    at_step,
    fit,
    messages,
    random_adapter,
    random_data,
    read,
    same_weights,
)
from torch.testing import assert_close

from sba_core import SBAError
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.progress import Progress
from sba_core.settings import TrainSettings
from sba_core.training import trainer as trainer_module
from sba_core.training.trainer import Trainer
from sba_core.training.validation import Validator


def test_a_run_with_four_rounds_of_previews_plans_once_and_builds_one_optimizer(run, monkeypatch):
    calls = Counter()

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.update([name]) or function(*a, **k))

    count(trainer_module, "choose_plan")
    count(Trainer, "_trial_step")
    count(torch.optim.Optimizer, "__init__")
    count(DiffusersBackbone, "sample_image")
    run(steps=4, preview_prompts="a", preview_steps=1, ema=0.5)
    assert calls == {"choose_plan": 1, "_trial_step": 1, "__init__": 1, "sample_image": 5}


@pytest.mark.parametrize("optimizer", ["adalite", "adamw"])
def test_a_state_dict_continues_exactly_and_a_wrong_one_changes_nothing(
    new_backbone, unet, optimizer
):
    data = random_data((3, 8, 8, 77))

    def new(**shape):
        backbone, settings = new_backbone(), TrainSettings(steps=4, ema=0.5, optimizer=optimizer)
        validator = Validator(backbone, data.items, settings)
        return Trainer(backbone, random_adapter(unet, **shape), data, settings, validator=validator)

    with new() as first, new() as second:
        first.validate(), first.train_step(), first.validate()
        second.load_state_dict(state := first.state_dict())
        for wrong in (
            new(rank=2).state_dict(),
            state | {"trainer.optimizer.0.step": torch.ones(2)},
        ):
            with pytest.raises(SBAError, match="not a state of this run"):
                second.load_state_dict(wrong)
        assert first.train_step() == second.train_step()
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("where", ["forward", "backward", "validation"])
def test_running_out_of_memory_takes_a_smaller_plan_and_changes_no_weight(
    run, pipeline, tmp_path, where
):
    left, events = [], []

    def run_out(*_):
        if left:
            raise left.pop()

    def hook(_, __, y):
        if where == "backward" and y.requires_grad:
            y.register_hook(run_out)
        elif where == ("forward" if y.requires_grad else "validation"):
            run_out()

    pipeline.unet.conv_out.register_forward_hook(hook)
    arm = at_step(3, lambda: left.extend([torch.OutOfMemoryError] * 2))
    options = {"ema": 0.5, "accumulation": 2}
    result = run(lambda event: events.append(event) or arm(event), pipeline, **options)
    assert_same(result, run(into=tmp_path / "whole", **options))
    said = [text for text in messages(events) if text.startswith("Memory ran out")]
    assert said and "Recomputing the norms" in said[-1]


@pytest.mark.parametrize(
    "options", [{"memory_limit": 1e-3}, {"memory_limit": 0.03, "batch_size": 16}]
)
def test_a_run_that_cannot_fit_is_refused_before_anything_is_encoded(
    new_backbone, tmp_path, options
):
    events = []
    with pytest.raises(SBAError, match="does not fit"):
        fit(new_backbone(), read(DATASET), tmp_path, events.append, checkpointing="off", **options)
    assert not any(isinstance(event, Progress) for event in events)
    assert not list(tmp_path.iterdir())


def test_captions_that_split_a_batch_are_not_counted_as_one(run, folder, tmp_path):
    """The long caption trains alone, so no call ever holds three pictures."""
    for name in "34":
        (folder / f"{name}.png").unlink()
    options = {"steps": 1, "batch_size": 3, "checkpointing": "off", "precision": "16"}
    plan = next(note for note in run(**options).notes if note.startswith("Memory"))
    limit = 1.01 * float(plan.split()[2])
    assert run(into=tmp_path / "limited", memory_limit=limit, **options).path.exists()


def test_training_leaves_the_starting_adapter_as_it_was(pipeline, tmp_path):
    start = random_adapter(pipeline.unet)
    before = start.copy()
    result = fit(DiffusersBackbone(pipeline, CPU), read(DATASET), tmp_path, start=start)
    assert same_weights(start, before) and not same_weights(result.adapter, before)
