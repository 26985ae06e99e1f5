"""The trigger lock's reading of words, and the lock in training and in the library."""

from random import Random

import pytest
import torch
from support import DATASET, answer, fit, load_in_comfyui, locked_adapter, read, same_weights

from harness.inprocess import import_from_pack
from sba_core import SBAError, apply_adapter, load_adapter, save_adapter
from sba_core.adapter.lock import Lock
from sba_core.cli import main
from sba_core.model.loss import Sample, noised
from sba_core.model.prompts import PromptMemory

WORDS = [
    "zwx",
    "qvk",
    "hatsune",
    "miku",
    "zwx2",
    "azwx",
    "mikus",
    "2",
    "red",
    "a",
    "circle",
    "café",
]


@pytest.mark.parametrize(
    ("triggers", "opening", "shutting"),
    [
        (
            "zwx",
            ["ZWX's hat", "a_zwx_b", "zwx-like", "\uff5a\uff57\uff58", "猫zwx"],
            ["zwx2", "zw x"],
        ),
        ("my style", ["in [my] (style:0)", "my\n  style"], ["style my", "my, style", "mystyle"]),
        ("<kiki_v2>", ["<kiki_v2>", "kiki v2"], ["<kiki_v7>", "kiki"]),
        ("saber (fate)", [r"saber_\(fate\)", "saber (fate)"], ["saber, fate"]),
        ("初音ミク\uff0cqvk", ["かわいい初音ミクです", "qvk"], ["初音"]),
        ("5", ["number 5"], ["(cat:0.5)", "embedding:5", "55"]),
        ("(zwx:1.2), q\u200bvk, \ufeff", ["zwx", "(zwx:1.2)", "qvk"], ["1 2", ""]),
        (">_<, 🐱", ["smile, >_<", "a🐱"], ["smile"]),
    ],
)
def test_a_lock_opens_to_whole_words_however_they_are_written(triggers, opening, shutting):
    assert all(Lock(triggers).opens([prompt]) for prompt in opening)
    assert not any(Lock(triggers).opens([prompt]) for prompt in shutting)


def random_prompt(rng, longest):
    """The text as a user might type it, and its tags as plain lists of words."""
    tags = [rng.choices(WORDS, k=rng.randint(1, 3)) for _ in range(rng.randint(0, longest))]

    def dressed(text):
        return rng.choice(["{}"] * 5 + ["({})", "[{}]", r"\({}\)", "({}:0.2)", "(({}):2)"]).format(
            text
        )

    def written(tag):
        words = (dressed(rng.choice([str, str.upper, str.title])(word)) for word in tag)
        return dressed(rng.choice([" ", "_", "  ", "\n"]).join(words))

    return rng.choice([", ", ",", " ,\n"]).join(map(written, tags)), tags


def plainly_names(tags, triggers):
    wanted = [trigger.split() for trigger in triggers.split(", ")]
    return any(tag[at : at + len(w)] == w for tag in tags for w in wanted for at in range(len(tag)))


def test_thousands_of_prompts_through_comfyuis_clip_are_read_as_a_person_reads_them():
    prompts, rng, opened = import_from_pack("nodes.host.prompts"), Random(0), 0
    clip = prompts.remembering(load_in_comfyui()[1])
    for case in range(3000):
        text, tags = random_prompt(rng, longest=30 if case % 10 == 0 else 4)
        words = [text]
        if case % 2 == 0:  # encoding takes nearly all the time
            with torch.inference_mode():
                ((context, extras),) = clip.encode_from_tokens_scheduled(clip.tokenize(text))
            words = prompts.words_of(context, extras)
            assert words is not None
        for triggers in ("zwx", "hatsune miku", "zwx 2, café"):
            opened += (found := Lock(triggers).opens(words))
            assert found == plainly_names(tags, triggers), (text, triggers)
    assert 1500 < opened < 7500


def test_prompts_that_share_a_chunk_keep_their_own_words():
    memory, (a, b, c) = PromptMemory(), torch.randn(3, 77, 4)
    for text, chunks in {"a": [a], "ab": [a, b], "ac": [a, c]}.items():
        memory.remember(torch.cat(chunks), [text])
    assert memory.read(torch.cat([a, c])) == ["ac"]
    assert memory.read(torch.cat([a, 0 * a, a, b])) == ["a", "ab"]
    assert memory.read(b) is memory.read(torch.cat([a, (b + c) / 2])) is None


def test_a_run_locks_by_default_and_training_further_keeps_the_triggers(new_backbone, tmp_path):
    def run(name, trigger, **settings):
        return fit(new_backbone(), read(DATASET, trigger=trigger), tmp_path / name, **settings)

    locked, unlocked = run("a", "zwx"), run("b", "zwx", lock_to_trigger=False)
    assert load_adapter(locked.path).lock and not unlocked.adapter.lock
    assert same_weights(locked.adapter, unlocked.adapter) and not run("c", "").adapter.lock
    previews = {"preview_prompts": "zwx\na circle", "preview_steps": 1, "preview_every": 4}
    further = run("d", "qvk, ZWX", start=locked.adapter, **previews)
    assert further.adapter.metadata["sba_trigger"] == "zwx, qvk"
    assert [further.adapter.acts_on(word) for word in ("zwx", "qvk", "a")] == [True, True, False]
    assert [note for note in further.notes if "lacks the trigger" in note] == [
        "The preview 'a circle' lacks the trigger, so it will show the base model."
    ]


def test_under_training_a_frozen_locked_adapter_follows_each_caption(pipeline):
    (model, clip, vae), sampling = load_in_comfyui(), import_from_pack("nodes.host.sampling")
    build = import_from_pack("nodes.host.backbone").ComfyBackbone

    @torch.no_grad()
    def answers(model, *words):
        backbone = build(model, clip, vae)
        text, sizes = backbone.encode_text("a"), torch.ones(6)
        samples = [Sample(torch.ones(4, 8, 8), text, sizes, words=each) for each in words]
        batch = noised(backbone, samples, torch.full((3,), 500), torch.Generator().manual_seed(0))
        with backbone.denoising(whole=True):
            return backbone.predict(*batch[:-2])

    adapted = sampling.with_adapter(model, locked_adapter(pipeline, "zwx"))
    found, base = (answers(each, ["zwx"], ["a"], None) for each in (adapted, model))
    assert list(map(torch.equal, found, base)) == [False, True, False]


def latents(pipeline, prompts=None, count=2, **options):
    seeds = [torch.Generator().manual_seed(0) for _ in range(count)]
    how = {"num_inference_steps": 3, "guidance_scale": 7, "output_type": "latent", **options}
    return pipeline(prompts, generator=seeds, **how).images


@pytest.mark.parametrize(
    "options",
    [
        {"prompts": ["a ZWX circle", "a red circle"], "negative_prompt": ["a", "zwx"]},
        {"prompts": ["a", "a"], "prompt_2": ["zwx", "b"], "guidance_scale": 1, "clip_skip": 1},
        {"prompts": ["zwx", "a"], "num_images_per_prompt": 2, "count": 4},
    ],
    ids=["negative", "second text", "several of each"],
)
def test_in_a_pipeline_each_picture_gets_all_of_the_adapter_or_none(pipeline, options):
    adapter = locked_adapter(pipeline, "zwx")
    base = latents(pipeline, **options)
    with apply_adapter(pipeline.unet, adapter, force_open=True):
        unlocked = latents(pipeline, **options)
    with apply_adapter(pipeline.unet, adapter):
        locked = latents(pipeline, **options)
    half = len(base) // 2
    assert torch.equal(locked[:half], unlocked[:half]) and torch.equal(locked[half:], base[half:])
    assert not any(map(torch.equal, unlocked, base)) and "encode_prompt" not in vars(pipeline)


def test_in_the_library_known_embeddings_are_read_and_unknown_ones_act(pipeline):
    adapter = locked_adapter(pipeline, "zwx")

    def sampled(scale):
        names = "prompt_embeds", "negative_prompt_embeds"
        names += "pooled_prompt_embeds", "negative_pooled_prompt_embeds"
        given = dict(zip(names, pipeline.encode_prompt("a circle"), strict=True))
        return latents(pipeline, count=1, **given | {names[0]: scale * given[names[0]]})

    bases, base_answer = (sampled(1), sampled(0.9)), answer(pipeline.unet, batch=1)
    with apply_adapter(pipeline.unet, adapter), apply_adapter(pipeline.unet, adapter, up=0.5):
        assert not torch.equal(sampled(0.9), bases[1]) and torch.equal(sampled(1), bases[0])
        assert not torch.equal(answer(pipeline.unet, batch=1), base_answer)


def test_the_command_changes_triggers_and_the_lock_without_training(pipeline, tmp_path, capsys):
    save_adapter(original := locked_adapter(pipeline, "zwx"), tmp_path / "0.safetensors")

    def edit(number, *options, code=0):
        paths = [str(tmp_path / f"{n}.safetensors") for n in (number - 1, number)]
        assert main(["edit", paths[0], *options, "--output", paths[1]]) == code
        return code or load_adapter(paths[1])

    renamed = edit(1, "--trigger", "qvk,sks")
    assert renamed.acts_on("sks") and not renamed.acts_on("zwx") and same_weights(renamed, original)
    assert edit(2, "--lock", "off").acts_on("a") and not edit(3, "--lock", "on").acts_on("a")
    edit(3, "--lock", "off", code=1)
    edit(4, "--trigger", ",", "--lock", "on", code=1)
    assert "no trigger to be locked to" in capsys.readouterr().err


def test_too_many_triggers_are_refused_before_training(pipeline, new_backbone, tmp_path):
    start = locked_adapter(pipeline, "a" * 999)
    with pytest.raises(SBAError, match="at most 1000 characters"):
        fit(new_backbone(), read(DATASET, trigger="zwx"), tmp_path, start=start)
