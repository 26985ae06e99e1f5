"""The trigger lock, in both hosts and in the library."""

import json

import pytest
import torch
from support import DATASET, fit, locked_adapter, read, same_weights

from sba_core import SBAError, apply_adapter, load_adapter, save_adapter
from sba_core.adapter.lock import KEY, Lock
from sba_core.adapter.lock_probes import make_lock
from sba_core.privacy import metadata_without_paths

WITH = ("zwx", "a red circle, ZWX", "a zwx square on a black background", "a circle, " * 40 + "zwx")
WITHOUT = ("", "a red circle", "ohwx, a blue cross", "wx z", "a circle, " * 40)


def opens(lock, backbone, prompt):
    return bool(lock.opens(backbone.encode_prompt(prompt).context[None]))


def test_a_lock_opens_to_its_trigger_anywhere_and_to_nothing_else(new_backbone):
    lock = Lock.from_text(make_lock(backbone := new_backbone(), "zwx").as_text())
    assert all(opens(lock, backbone, prompt) for prompt in WITH)
    assert not any(opens(lock, backbone, prompt) for prompt in WITHOUT)


@pytest.mark.parametrize(
    ("trigger", "opening", "shutting"),
    [
        ("my style", "a circle in my style", "style, my circle"),
        ("<kiki_v2>", "<kiki_v2>, a circle", "<kiki_v7>, a circle"),
        ("saber (fate)", "saber (fate), a circle", "saber, a circle"),
    ],
)
def test_a_trigger_of_several_parts_needs_them_all(new_backbone, trigger, opening, shutting):
    lock = make_lock(backbone := new_backbone(), trigger)
    assert opens(lock, backbone, opening) and not opens(lock, backbone, shutting)


def test_tokens_match_in_order_and_within_the_gap():
    def score(gap, *tokens):
        return Lock(torch.eye(2, 4), gap).score(torch.eye(3)[list(tokens)][None]).item()

    assert [score(0, 2, 0, 1), score(0, 1, 0), score(0, 0, 2, 1)] == [1, 0, 0]
    assert [score(1, 0, 1), score(1, 0, 2, 1), score(1, 0, 2, 2, 1)] == [1, 1, 0]


def test_a_zeroed_prompt_opens_nothing():
    assert not Lock(torch.ones(1, 4), 0).opens(torch.zeros(1, 77, 3))


def test_no_lock_is_taken_for_a_path():
    for _ in range(300):
        metadata = {KEY: Lock(torch.randn(4, 65), 0).as_text()}
        assert metadata_without_paths(metadata) == metadata


def test_a_run_locks_by_default_without_changing_what_it_trains(new_backbone, tmp_path):
    def run(name, trigger, **settings):
        return fit(new_backbone(), read(DATASET, trigger=trigger), tmp_path / name, **settings)

    locked, unlocked = run("a", "zwx"), run("b", "zwx", lock_to_trigger=False)
    assert load_adapter(locked.path).lock and locked.adapter.lock
    assert same_weights(locked.adapter, unlocked.adapter) and not unlocked.adapter.lock
    assert not run("c", "").adapter.lock
    further = run("d", "zwx", start=locked.adapter, lock_to_trigger=False)
    assert not further.adapter.lock
    for name, trigger in (("e", "!!"), ("f", "picture")):  # no word, and one that it cannot tell
        outcome = run(name, trigger)
        assert not outcome.adapter.lock and any("Not locked" in note for note in outcome.notes)


def test_in_a_pipeline_each_picture_gets_all_of_the_adapter_or_none(pipeline):
    adapter = locked_adapter(pipeline, "zwx")

    def sampled():
        seeds = [torch.Generator().manual_seed(seed) for seed in range(2)]
        how = {"num_inference_steps": 3, "guidance_scale": 7, "output_type": "latent"}
        return pipeline(["a zwx circle", "a red circle"], generator=seeds, **how).images

    base = sampled()
    with apply_adapter(pipeline.unet, adapter, force_open=True):
        unlocked = sampled()
    with apply_adapter(pipeline.unet, adapter):
        locked = sampled()
    assert torch.equal(locked[0], unlocked[0]) and torch.equal(locked[1], base[1])
    assert not any(map(torch.equal, unlocked, base))


@pytest.mark.parametrize(
    "change",
    [
        {"gap": -1},
        {"gap": 10**9},
        {"gap": "1"},
        {"probes": []},
        {"probes": ["AAAAAA=="] * 17},
        {"probes": ["AAAA"]},
        {"probes": ["AADAfw=="]},
        {"probes": ["AAAAAA==", ""]},
        {"probes": 1},
    ],
)
def test_a_damaged_lock_is_refused_and_not_ignored(shared_pipeline, tmp_path, change):
    adapter = locked_adapter(shared_pipeline, "zwx")
    damaged = json.dumps(json.loads(adapter.metadata[KEY]) | change)
    save_adapter(adapter, path := tmp_path / "a.safetensors", {KEY: damaged})
    with pytest.raises(SBAError, match=r"a\.safetensors is damaged: its sba_lock"):
        load_adapter(path)
