"""Stopping, continuing and watching a run on a real ComfyUI server."""

import json
import os
import signal
import time
from functools import partial

import pytest
import torch
from PIL import Image
from support import NEW_ADAPTER, arm, same_weights, sample, saved

from harness.graph import Graph
from harness.server import WorkflowError, running_server
from sba_core import load_adapter
from sba_core.training.state_file import read_run_header

SETTINGS = {"steps": 8, "batch_size": 2, "lr": 0.01, "ema": 0.9, "checkpointing": "on"}


def train(server, name, **settings):
    graph = Graph()
    node = graph.train(graph.dataset(trigger="zwx"), name, **{**SETTINGS, **settings})
    return server.run(graph)[node.id]


def base_picture(server):
    graph = Graph()
    return server.latents(graph, sample(graph, graph.model, "zwx"))[0]


def test_cancel_in_backward_generate_and_continue_equals_an_unbroken_run(server):
    base, expected = base_picture(server), load_adapter(saved(server, train(server, "unbroken")))
    for done in (2, 4):
        arm(server, "interrupt", 3)
        with pytest.raises(WorkflowError, match="SBATrain: cancelled"):
            train(server, "night")
        graph = Graph()
        stopped = graph.load_adapter(f"night_00001_stopped_at_{done}.safetensors")[0]
        assert not torch.equal(server.latents(graph, sample(graph, stopped, "zwx"))[0], base)
        assert torch.equal(base_picture(server), base)

    other = train(server, "night", lr=0.02)
    assert "The unfinished night_00001, at step 4, differs in: lr." in other["text"][0]
    assert saved(server, other).name == "night_00002.safetensors"
    shown = train(server, "night", checkpointing="off")
    assert "Resuming from step 4" in shown["text"][0]
    assert saved(server, shown).name == "night_00001.safetensors"
    assert same_weights(load_adapter(saved(server, shown)), expected)
    assert not list(server.base.glob("output/sba/night_*/*.sba-run"))


@pytest.mark.parametrize("precision", ["16", "8"])
def test_previews_are_sba_loaders_pixels_and_change_no_weight(server, precision):
    prompts, name = (
        ["zwx, a (red:1.3) circle", "a blue square, " * 30 + "zwx"],
        f"watched{precision}",
    )
    fitting = {"precision": precision, "compile": "off"}
    watch = {"preview_prompts": "\r\n\n".join(prompts), "preview_every": 4, "keep_every": 4}
    watch |= {"preview_steps": 3, "preview_cfg": 3.0, "preview_seed": 7}
    shown = train(server, name, **watch, **fitting)
    plain = train(server, f"unwatched{precision}", **fitting)
    assert same_weights(*(load_adapter(saved(server, each)) for each in (shown, plain)))

    graph = Graph()
    files = (f"{name}_00001{ending}.safetensors" for ending in ("_step_4", ""))
    models = [graph.model, *(graph.load_adapter(file)[0] for file in files)]
    how = {"size": 128, "seed": 7, "scheduler": "simple"}
    rows = [[graph.picture(sample(graph, m, text, **how)) for text in prompts] for m in models]
    pictures, (sheet, curve) = server.run(graph), shown["images"]
    sheet, seen = Image.open(server.file(sheet)), set()
    for row, nodes in enumerate(rows):
        for column, node in enumerate(nodes):
            left, top = 80 + 134 * column, 72 + 134 * row
            seen.add(pixels := server.picture(pictures[node.id]).tobytes())
            assert sheet.crop((left, top, left + 128, top + 128)).tobytes() == pixels
    assert len(seen) == 6
    assert Image.open(server.file(curve)).size == (880, 300)


def test_a_previews_options_and_sampler_give_ksamplers_pixels(server):
    options = "--n red --w 64 --h 100 --d 3 --l 2.5 --s 2 --ss euler_a"
    lines = f"# a note\nzwx, a circle\nzwx, a cross {options}"
    watch = {"preview_prompts": lines, "preview_negative": "blue", "preview_steps": 3}
    watch |= {"preview_sampler": "dpmpp_2m", "preview_scheduler": "karras", "preview_every": 1}
    shown, plain = train(server, "options", steps=2, **watch), train(server, "no_options", steps=2)
    assert same_weights(*(load_adapter(saved(server, each)) for each in (shown, plain)))

    graph = Graph()
    model = graph.load_adapter(saved(server, shown).name)[0]
    first = {"negative": graph.text("blue"), "steps": 3, "cfg": 7.0, "sampler_name": "dpmpp_2m"}
    second = {"negative": graph.text("red"), "steps": 2, "cfg": 2.5, "seed": 3}
    second["sampler_name"] = "euler_ancestral"
    second["latent_image"] = graph.add("EmptyLatentImage", width=64, height=96, batch_size=1)[0]
    nodes = [
        graph.picture(graph.sample(model, text, scheduler="karras", **how))
        for text, how in (("zwx, a circle", first), ("zwx, a cross", second))
    ]
    pictures, sheet = server.run(graph), Image.open(server.file(shown["images"][0]))
    for node, box in zip(nodes, [(80, 340, 208, 468), (214, 340, 278, 436)], strict=True):
        assert sheet.crop(box).tobytes() == server.picture(pictures[node.id]).tobytes()
    with pytest.raises(WorkflowError, match=r"no sampler 'pndm' here.*dpmpp_2m"):
        train(server, "options", preview_prompts="a --ss pndm")


def test_memory_and_the_model_are_as_before_after_cancels_failures_and_finishes(server):
    def census(forget=False):
        if forget:  # the outputs that ComfyUI itself caches
            server.request("/free", {"free_memory": True})
            server.run(graph_with_census()[0])
        graph, node = graph_with_census()
        return json.loads(server.run(graph)[node.id]["text"][0])

    def graph_with_census():
        graph = Graph()
        graph.dataset(trigger="zwx")
        return graph, graph.add("Census", model=graph.model)

    base = base_picture(server)
    train(server, "warm_up", steps=1)
    size, hooks = census(forget=True)
    slack = 200_000  # an adapter is 900 kB
    stops = [("interrupt", "cancelled")] * 3 + [("nan", "no longer a number at step 3")] * 2
    for seed, (event, message) in enumerate([*stops, ("oom", "does not fit.*from step 2")]):
        arm(server, event, 3)
        with pytest.raises(WorkflowError, match=message):
            train(server, "stopped", seed=seed, precision="16")
        assert census() == [pytest.approx(size, abs=slack), hooks]
    for seed in range(3):
        train(server, "finished", seed=seed, steps=2, preview_prompts="a", preview_steps=1)
        assert census()[1] == hooks == 0
        assert torch.equal(base_picture(server), base)
    assert census(forget=True)[0] == pytest.approx(size, abs=slack)


def test_a_v_prediction_model_with_zero_terminal_snr_trains_at_its_last_timestep(server):
    graph = Graph()
    model = graph.add(
        "ModelSamplingDiscrete", model=graph.model, sampling="v_prediction", zsnr=True
    )
    node = graph.train(graph.dataset(), "v", model=model[0], steps=2, min_timestep=999)
    shown = server.run(graph)[node.id]
    assert "v-prediction and zero terminal SNR" in shown["text"][0]
    assert load_adapter(saved(server, shown)).lora_B[0].any()


def test_the_node_shows_a_newcomer_few_settings(server):
    inputs = server.request("/object_info/SBATrain")["SBATrain"]["input"]
    widgets = {
        n: o for n, (_, o) in (inputs["required"] | inputs["optional"]).items() if "default" in o
    }
    basic = [name for name, options in widgets.items() if not options.get("advanced")]
    assert basic == [
        "name",
        "steps",
        "lr",
        "batch_size",
        "seed",
        "preview_prompts",
        "epochs",
        "rank",
    ]


def test_epochs_and_rank_are_on_the_node(server):
    adapter = load_adapter(
        saved(server, train(server, "e", steps=0, epochs=1, batch_size=6, rank=3))
    )
    assert (adapter.rank, adapter.metadata["sba_steps"]) == (3, "3")
    with pytest.raises(WorkflowError, match="Set one of them to 0"):
        train(server, "e", epochs=1)


def saving_nodes(name):
    graph = Graph()
    trained = graph.train(graph.dataset(), f"{name}_trained", steps=2)
    copy = graph.add("SBASave", adapter=trained[1], name=f"{name}_copy")
    links = {"model": graph.model, "clip": graph.clip, "adapter": trained[1]}
    small = {"prompt": "a", "size": 64, "pictures": 1, "steps": 2, "cfg": 1.0}
    return graph, [trained, copy, graph.add("SBAExportLoRA", **links, name=name, **small)]


def test_a_deleted_result_is_written_again_and_only_then(server):
    graph, nodes = saving_nodes("deleted")

    def files():
        server.run(graph)
        return sorted(server.base.glob("output/*/deleted*.safetensors"))

    first = files()
    assert len(first) == len(nodes) and files() == first
    for path in first[:2]:
        path.unlink()
        assert files() == files() == first
    first[2].unlink()
    assert len([path for path in files() if "trained" in path.name]) == 1


def test_a_finished_run_is_used_again_once_comfyui_has_forgotten_it(server):
    first = train(server, "once")
    server.free(everything=True)
    again = train(server, "once")
    assert "once_00001.safetensors is the finished result" in again["sba_run"][0]["notes"][0]
    assert again["sba_run"][0]["loss"] == first["sba_run"][0]["loss"]
    unlocked = load_adapter(saved(server, train(server, "once", lock_to_trigger=False)))
    assert same_weights(unlocked, load_adapter(saved(server, again))) and not unlocked.lock
    assert len(list(server.base.glob("output/sba/once_*"))) == 3  # with one run's folder


def test_a_folder_that_comfyui_does_not_list_is_numbered_too(server):
    for seed in range(2):
        graph = Graph()
        adapter = graph.add("SBAInject", model=graph.model, **{**NEW_ADAPTER, "seed": seed})
        graph.add("SBASave", adapter=adapter[0], name=".git/a")
        server.run(graph)
    names = sorted(path.name for path in server.base.glob("output/sba/.git/*"))
    assert names == ["a_00001.safetensors", "a_00002.safetensors"]


@pytest.mark.parametrize("name", ["猫" * 78, "a" * 250, "a" * 256 + "/b"], ids=len)
def test_a_name_that_is_too_long_is_refused_when_queued(server, name):
    with pytest.raises(WorkflowError, match="too long for a file"):
        server.queue(saving_nodes(name)[0])


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_quitting_comfyui_saves_the_last_whole_step(tmp_path, request, stop):
    request.addfinalizer(partial(signal.signal, stop, signal.signal(stop, lambda *_: None)))
    with running_server(tmp_path, "--cpu") as server:  # which would inherit an ignored signal
        graph = Graph()
        graph.train(graph.dataset(resolution=64), "night", steps=100_000)
        server.queue(graph)
        while "loss=" not in server.log():
            server.request("/queue")
            time.sleep(0.1)
        server.process.send_signal(stop)
        assert server.process.wait(60) == {signal.SIGINT: 0, signal.SIGTERM: -stop}[stop]
    (state,), (file,) = (list(tmp_path.glob(f"output/sba/{p}")) for p in ("*/*-run", "*_stopped*"))
    assert read_run_header(state).step == int(load_adapter(file).metadata["sba_steps"]) > 0
