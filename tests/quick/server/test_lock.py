"""The lock and the loader's reports, on a real server."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support import STORED, locked_adapter, saved, stir

from harness.graph import Graph
from sba_core import load_adapter, save_adapter
from sba_core.adapter.file import read_metadata

FILLER = "a circle, " * 24 + "a a "  # 74 tokens
MIKU = "miku.safetensors"


@pytest.fixture(scope="module", autouse=True)
def _installed(server, shared_pipeline):
    triggers = {"miku": "hatsune miku", "outfits": "zwx, qvk", "other": "sks"}
    for seed, (name, trigger) in enumerate(triggers.items(), 400):
        adapter = locked_adapter(shared_pipeline, trigger, seed)
        save_adapter(adapter, server.base / "models" / "sba" / f"{name}.safetensors")


def outcome(server, build, name=MIKU, routed=True, negative=""):
    """The loader's report, once the picture is seen to be all of the adapter's or the base's."""
    graph = Graph()
    loader = (graph.load_and_route if routed else graph.load_adapter)(name)
    links = {"positive": build(graph), "negative": graph.text(negative)}
    apply = {"model": graph.model, "adapter": graph.load_adapter(name)[1], "strength": 1.0}
    models = loader[0], graph.add("SBAApply", **apply, force_open=True)[0], graph.model
    samples = (graph.sample(model, "", 64, steps=2, cfg=7.0, **links) for model in models)
    ours, forced, base = server.latents(graph, *samples)
    (report,) = (r for r in reports(server) if r["node"] == loader.id and r["state"] != "unlocked")
    assert not torch.equal(forced, base)
    assert torch.equal(ours, base if report["text"].startswith("Did not act") else forced)
    return report["state"]


def reports(server):
    (job,) = server.request("/history?max_items=1")
    return server.request("/sba/usage", {"job": job})["reports"]


def text(prompt):
    return lambda graph: graph.text(prompt)


def two_texts(text_g, text_l):
    sizes = dict.fromkeys(["width", "height", "target_width", "target_height"], 64)
    values = {**sizes, "crop_w": 0, "crop_h": 0, "text_g": text_g, "text_l": text_l}
    return lambda graph: graph.add("CLIPTextEncodeSDXL", clip=graph.clip, **values)[0]


def joined(kind, first, second, **values):
    def build(graph):
        links = {"conditioning_to": graph.text(first), "conditioning_from": graph.text(second)}
        return graph.add(f"Conditioning{kind}", **links, **values)[0]

    return build


def after_clip_skip(prompt):
    def build(graph):
        clip = graph.add("CLIPSetLastLayer", clip=graph.clip, stop_at_clip_layer=-1)[0]
        return graph.add("CLIPTextEncode", clip=clip, text=prompt)[0]

    return build


def by_another_pack(prompt):
    return lambda graph: graph.add("OtherPacksEncode", clip=graph.clip, text=prompt)[0]


CASES = {
    "across token 75": (text(FILLER + "hatsune miku"), "open"),
    "the same first chunk": (text(FILLER + "hatsune mikus"), "shut"),
    "underscore": (text("Hatsune_Miku, a circle"), "open"),
    "weight": (text("(hatsune miku:0.5)"), "open"),
    "a digit on its end": (text("hatsune miku2"), "shut"),
    "text_g alone": (two_texts("hatsune miku", FILLER * 2), "open"),
    "text_l alone": (two_texts("a circle", "hatsune miku"), "open"),
    "two places": (two_texts("hatsune miku, a circle", "a circle, hatsune miku"), "open"),
    "half in each": (two_texts("hatsune", "miku"), "shut"),
    "second of a concat": (joined("Concat", "a circle", "hatsune miku"), "open"),
    "concat without": (joined("Concat", "a circle", FILLER * 2), "shut"),
    "average": (
        joined("Average", "a circle", "a cross", conditioning_to_strength=0.5),
        "unreadable",
    ),
    "clip skip": (after_clip_skip("hatsune miku"), "open"),
    "clip skip without": (after_clip_skip("a circle"), "shut"),
    "another pack": (by_another_pack("a circle BREAK hatsune_miku"), "open"),
    "another pack without": (by_another_pack("a circle BREAK a cross"), "shut"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_lock_reads_the_prompts_words(server, case):
    build, expected = CASES[case]
    assert outcome(server, build) == expected


def test_without_a_routed_clip_it_acts_even_on_a_prompt_that_it_has_read_before(server):
    assert outcome(server, text("a square")) == "shut"
    assert outcome(server, text("a square"), routed=False) == "unrouted"


def test_any_of_several_triggers_opens_it(server):
    states = [outcome(server, text(word), "outfits.safetensors") for word in ("zwx", "qvk", "a")]
    assert states == ["open", "open", "shut"]


def test_a_stored_lock_opens_by_its_trigger(server):
    path = server.base / "models/sba/stored_lock.safetensors"
    save_adapter(load_adapter(STORED / "1/adapter.safetensors"), path, {"note": "a copy"})
    assert [outcome(server, text(word), path.name) for word in ("(sunset:0.1)", "a")] == [
        "open",
        "shut",
    ]


def test_a_trigger_in_the_negative_alone_opens_nothing(server):
    assert outcome(server, text("a circle"), negative="hatsune miku") == "negative"
    graph = Graph()
    first = graph.load_and_route(MIKU)[0]
    both = graph.load_and_route("other.safetensors", model=first)[0]
    how = {"steps": 2, "cfg": 7.0, "negative": graph.text("sks")}
    samples = (graph.sample(model, "hatsune miku", 64, **how) for model in (both, first))
    assert torch.equal(*server.latents(graph, *samples))


@pytest.mark.parametrize("strength", [0.0, 0.5])
def test_apply_takes_the_place_of_its_loader(server, strength):
    graph = Graph()
    loader = graph.load_and_route(MIKU)
    applied = graph.add("SBAApply", model=loader[0], adapter=loader[1], strength=strength)[0]
    models = applied, graph.load_adapter(MIKU, strength)[0]
    samples = (graph.sample(model, "hatsune miku", 64, steps=2) for model in models)
    assert torch.equal(*server.latents(graph, *samples))
    assert any(report["node"] == loader.id for report in reports(server)) == bool(strength)


def test_a_cached_picture_is_reported_under_the_ids_of_its_new_workflow(server):
    for spare in range(2):
        graph = Graph()
        for _ in range(spare):
            graph.empty(64)
        loader = graph.load_and_route(MIKU)
        server.latents(graph, graph.sample(loader[0], "a cached circle", 64, steps=1))
        assert [(each["node"], each["state"]) for each in reports(server)] == [(loader.id, "shut")]


def test_trains_clip_is_read_and_save_changes_the_triggers(server):
    graph = Graph()
    trained = graph.train(graph.dataset(trigger="zwx"), "routes", steps=2, lr=0.01)
    graph.clip = trained[4]
    samples = [graph.sample(model, "a circle", 64, steps=2) for model in (trained[0], graph.model)]
    assert torch.equal(*server.latents(graph, *samples))
    renamed = graph.add("SBASave", adapter=trained[1], name="renamed", trigger="qvk")
    unlocked = graph.add("SBASave", adapter=trained[1], name="unlocked", lock="off")
    shown = server.run(graph)
    assert load_adapter(saved(server, shown[renamed.id])).lock.triggers == "qvk"
    assert not load_adapter(saved(server, shown[unlocked.id])).lock


def test_a_prompt_that_looks_like_a_path_is_embedded_unchanged(server):
    graph, prompt = Graph(), "top of /r/pics, a green triangle"
    text = graph.text(prompt)
    node = graph.train(graph.dataset(), "embeds", steps=1, preview_prompts=prompt, preview_steps=1)
    embedded = json.loads(read_metadata(saved(server, server.run(graph)[node.id]))["prompt"])
    assert (
        embedded[text[0]]["inputs"]["text"]
        == embedded[node.id]["inputs"]["preview_prompts"]
        == prompt
    )


def test_another_kind_of_model_is_noted_and_a_merge_is_not(server, new_pipeline):
    for name, change in {"merge": 0.1, "family": 0.7}.items():
        pipeline = new_pipeline()
        for p in pipeline.unet.parameters():
            p.data += change * p.square().mean().sqrt() * torch.randn_like(p)
        stir(pipeline.text_encoder)
        pipeline.save_pretrained(server.base / "models" / "diffusers" / name)
    layer = "unet.up_blocks.1.attentions.1.proj_out"
    (server.base / "models" / "loras").mkdir(exist_ok=True)
    factors = {"lora_B": torch.randn(64, 2) / 100, "lora_A": torch.randn(2, 64)}
    lora = {f"{layer}.{name}.weight": tensor for name, tensor in factors.items()}
    save_file(lora, server.base / "models/loras/under.safetensors")

    def with_lora(graph, model, kind="LoraLoaderModelOnly"):
        return graph.add(kind, model=model, lora_name="under.safetensors", strength_model=1.0)[0]

    graph = Graph()
    node = graph.train(
        graph.dataset(trigger="zwx"), "kin", model=with_lora(graph, graph.model), steps=1
    )
    name = saved(server, server.run(graph)[node.id]).name

    def notes(checkpoint="demo/mini_sdxl", then=with_lora):
        graph = Graph(checkpoint)
        model = then(graph, graph.load_and_route(name)[0])
        server.latents(graph, graph.sample(model, "zwx", 64, steps=1))
        (report,) = reports(server)
        assert report["state"] == "open"
        return " ".join(report["notes"])

    def in_v(graph, model):
        values = {"model": with_lora(graph, model), "sampling": "v_prediction", "zsnr": False}
        return graph.add("ModelSamplingDiscrete", **values)[0]

    assert notes() == notes("diffusers/merge") == ""
    assert notes(then=lambda *a: with_lora(*a, "LoraLoaderBypassModelOnly")) == ""
    assert (
        notes("diffusers/family") == "It was trained on another family of checkpoint (mini_sdxl)."
    )
    assert notes(then=in_v) == "It was trained for epsilon, and this model is v-prediction."
    assert "over a LoRA" in notes(then=lambda _, model: model)
