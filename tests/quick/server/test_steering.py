"""Locks, steering, SBA Inspect and SBA Export LoRA on a real server."""

import pytest
import torch
from support import locked_adapter, sample
from torch.testing import assert_close

from harness.graph import Graph
from harness.server import WorkflowError
from sba_core import UNetAdapter, load_adapter, save_adapter

CLOSE = {"rtol": 1e-3, "atol": 2e-2}  # other batches round differently, and CFG multiplies that


@pytest.fixture(scope="module", autouse=True)
def _installed(server, shared_pipeline):
    for seed, trigger in enumerate(("zwx", "sks"), 300):
        adapter = locked_adapter(shared_pipeline, trigger, seed)
        save_adapter(adapter, server.base / "models" / "sba" / f"{trigger}.safetensors")


def steered(graph, name="zwx", model=None, strength=1.0, **steering):
    adapter, model = graph.load_adapter(f"{name}.safetensors")[1], model or graph.model
    links = {"model": model, "adapter": adapter, "clip": graph.clip}
    node = graph.add("SBAApply", **links, strength=strength, **steering)
    graph.clip = node[1]
    return node[0]


def results(server, graph, prompt, *models, **settings):
    how = {"cfg": 7.0, **settings}
    return server.latents(graph, *(sample(graph, model, prompt, **how) for model in models))


@pytest.mark.parametrize(
    "prompt", ["zwx, a red circle", "a circle, (zwx:1.3)", "a (zwx:0.8) cross"]
)
def test_an_open_lock_gives_the_unlocked_adapter_at_any_cfg(server, prompt):
    graph = Graph()
    models = graph.load_adapter("zwx.safetensors")[0], steered(graph, force_open=True), graph.model
    locked, unlocked, base = results(server, graph, prompt, *models)
    assert torch.equal(locked, unlocked) and not torch.allclose(locked, base, **CLOSE)


def test_a_shut_lock_gives_the_base_model_and_says_so_each_time(server):
    graph, said = Graph(), server.log().count("lacks 'zwx'")
    shut = steered(graph, strength=0.9)
    models = shut, shut, graph.model, steered(graph, force_open=True)
    locked, _, base, forced = results(server, graph, "a red circle", *models)
    assert torch.equal(locked, base) and not torch.equal(forced, base)
    assert server.log().count("lacks 'zwx'") == said + 2


def test_two_locked_adapters_stack_and_each_answers_to_its_own_trigger(server):
    for words in (["zwx"], ["sks"], ["sks", "zwx"], []):
        graph = Graph()
        both, expected = steered(graph, "zwx", steered(graph, "sks")), graph.model
        for word in words:
            expected = steered(graph, word, expected, force_open=True)
        assert torch.equal(*results(server, graph, ", ".join([*words, "a circle"]), both, expected))


@pytest.mark.parametrize("kind", ["mask", "area", "time"])
def test_the_negative_follows_each_region_of_the_positive(server, kind):
    """One step, so that a region's result does not depend on the other's."""
    graph = Graph()
    graph.load_and_route("zwx.safetensors")

    def confined(text, left):
        text = graph.add("CLIPTextEncode", clip=graph.clip, text=text)[0]
        if kind == "time":
            times = {"start": 0.0 if left == 0 else 0.5, "end": 0.5 if left == 0 else 1.0}
            return graph.add("ConditioningSetTimestepRange", conditioning=text, **times)[0]
        if kind == "area":
            area = {"width": 64, "height": 128, "x": left, "y": 0, "strength": 1.0}
            return graph.add("ConditioningSetArea", conditioning=text, **area)[0]
        ground = graph.add("SolidMask", value=0.0, width=128, height=128)[0]
        half = graph.add("SolidMask", value=1.0, width=64, height=128)[0]
        placed = {"destination": ground, "source": half, "x": left, "y": 0, "operation": "add"}
        masked = {"mask": graph.add("MaskComposite", **placed)[0], "set_cond_area": "default"}
        return graph.add("ConditioningSetMask", conditioning=text, strength=1.0, **masked)[0]

    parts = {"conditioning_1": confined("zwx circle", 0), "conditioning_2": confined("a cross", 64)}
    positive, links = graph.add("ConditioningCombine", **parts)[0], []
    opened = steered(graph, force_open=True, end=0.5 if kind == "time" else 1.0)
    for model in (steered(graph), opened, graph.model):
        links.append(sample(graph, model, size=128, cfg=7.0, steps=3 if kind == "time" else 1))
        graph.nodes[links[-1][0]]["inputs"] |= {"positive": positive, "scheduler": "simple"}
    locked, unlocked, base = server.latents(graph, *links)
    if kind == "time":
        assert_close(locked, unlocked, **CLOSE)
    else:  # an area's negative is mixed with the whole picture's, unless it is split
        if kind == "mask":
            assert_close(locked[..., :8], unlocked[..., :8], **CLOSE)
            assert_close(locked[..., 8:], base[..., 8:], **CLOSE)
        else:
            other = steered(graph, strength=2.0)
            graph.nodes[links[0][0]]["inputs"]["model"] = other
            assert_close(server.latents(graph, links[0])[0][..., 8:], locked[..., 8:], **CLOSE)
    assert not torch.allclose(locked[..., :8], base[..., :8], **CLOSE)


def test_block_strengths_equal_a_file_scaled_by_hand(server):
    folder = server.base / "models" / "sba"
    tensors = (adapter := load_adapter(folder / "zwx.safetensors")).layer_tensors()
    factors = {"down": 0.0, "mid": -1.0, "up_blocks.0.attentions.1": 2.0, "up": 0.5}
    for layer, named in tensors.items():
        named["lora_B"] *= next(f for start, f in factors.items() if layer.startswith(start))
    save_adapter(UNetAdapter(tensors, adapter.metadata), folder / "by_hand.safetensors")
    graph = Graph()
    ours = steered(graph, down=0.0, middle=-1.0, up=0.5, blocks=" Up.0.1 = 2 ,")
    assert torch.equal(*results(server, graph, "zwx", ours, steered(graph, "by_hand")))
    for wrong in ("up.9.9=1", "up.0.1", "up.0.1=nan"):
        graph = Graph()
        with pytest.raises(WorkflowError, match=r"blocks are down\.1\.0, down\.2\.0, middle, up"):
            results(server, graph, "zwx", steered(graph, blocks=wrong))


@pytest.mark.parametrize(
    ("steering", "strengths"),
    [
        ({"start": 0.2, "end": 0.6}, [0, 1, 1, 0]),
        ({"ramp": "rise"}, [0, 250 / 999, 500 / 999, 750 / 999]),
        ({"end": 0.6, "ramp": "fall"}, [1, 1 - 250 / 599.4, 1 - 500 / 599.4, 0]),
    ],
)
def test_timing_equals_sampling_step_by_step_at_those_strengths(server, steering, strengths):
    graph = Graph()
    whole = sample(graph, steered(graph, **steering), "zwx", steps=4, scheduler="simple")
    shared = {
        k: v for k, v in graph.nodes[whole[0]]["inputs"].items() if k not in ("seed", "denoise")
    }
    for step, strength in enumerate(strengths):
        own = {"model": steered(graph, strength=strength), "noise_seed": 0}
        own |= {
            "add_noise": "disable" if step else "enable",
            "return_with_leftover_noise": "enable",
        }
        part = graph.add(
            "KSamplerAdvanced", **shared | own, start_at_step=step, end_at_step=step + 1
        )
        shared["latent_image"] = part[0]
    assert_close(*server.latents(graph, whole, shared["latent_image"]), **CLOSE)


def test_training_on_a_timed_adapter_is_refused(server):
    graph = Graph()
    graph.train(graph.dataset(), "timed", model=steered(graph, end=0.5), steps=1)
    with pytest.raises(WorkflowError, match="no start, end or ramp"):
        server.run(graph)


def test_inspect_says_what_a_prompt_does(server):
    graph = Graph()
    links = {"model": graph.model, "clip": graph.clip}
    links["adapter"] = graph.load_adapter("zwx.safetensors")[1]
    prompts = "zwx, a circle", "a circle", "a circle, " * 40 + "zwx"
    nodes = [graph.add("SBAInspect", prompt=prompt, **links) for prompt in prompts]
    shown = server.run(graph)
    opened, shut, late = (shown[node.id]["text"][0] for node in nodes)
    assert "lock is open" in opened and "Rank 4, 3 bases" in opened and "75" not in opened[:90]
    assert "lock is shut" in shut and "lacks the trigger" in shut
    assert "lock is open" in late and "past the 75 tokens" in late
    assert server.picture(shown[nodes[0].id]).width > 500


def test_the_stock_loader_takes_the_exported_lora(server):
    graph = Graph()
    trained = graph.train(graph.dataset(trigger="zwx"), "to_export", steps=60, lr=0.01)
    links = {"model": trained[0], "clip": graph.clip, "adapter": trained[1]}
    node = graph.add("SBAExportLoRA", name="near", prompt="a red circle", steps=8, **links)
    shown = server.run(graph)[node.id]
    assert "differs from the adapter's by" in shown["text"][0]

    graph, name = Graph(), shown["sba_saved"][0]["name"]
    lora = graph.add("LoraLoaderModelOnly", model=graph.model, lora_name=name, strength_model=1.0)
    models = lora[0], steered(graph, "to_export_00001"), graph.model
    near, adapted, base = results(
        server, graph, "zwx, a red circle", *models, cfg=3.0, steps=8, size=128
    )
    assert (near - adapted).norm() < 0.7 * (base - adapted).norm()
    assert "lora key not loaded" not in server.log()
