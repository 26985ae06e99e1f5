"""Datasets on a real ComfyUI server."""

import re
import time

import pytest
import torch
from support import contents, link, picture, saved, texture

from harness.graph import Graph
from harness.server import WorkflowError
from sba_core import load_adapter


def report(server, folder, **settings):
    graph = Graph()
    dataset = graph.dataset(folder, **settings)
    return server.run(graph)[dataset[0]]["text"][0]


def trained(server, graph, node):
    return load_adapter(saved(server, server.run(graph)[node.id]))


def linked(graph, text):
    """ComfyUI checks no value that comes through a link."""
    text = graph.add("PrimitiveString", value=text)[0]
    return graph.add("ComfySwitchNode", switch=True, on_true=text, on_false=text)[0]


def test_the_node_runs_alone_with_only_its_basic_inputs_and_shows_the_sheet(server):
    picture(server.base / "datasets" / "Übung" / "初音" / "(1).png", caption="a red square")
    info = server.request("/object_info/SBADataset")["SBADataset"]
    assert "Übung/初音" in info["input"]["required"]["folder"][1]["options"]
    graph = Graph()
    node = graph.add("SBADataset", folder="Übung\\初音", trigger="", resolution=1024)
    shown = server.run(graph)[node.id]
    assert shown["text"] == ["Pictures: 1\nBuckets: 1 at 128x128"]
    assert server.picture(shown).getpixel((100, 100)) == (255, 0, 0)


def test_an_edit_trains_again_and_encodes_only_itself(server):
    own, other = server.base / "input" / "edited", server.base / "input" / "class"
    for seed, path in enumerate([own / "a.png", own / "b.png", other / "c.png"]):
        texture((64, 64), seed).save(picture(path, caption=f"edited {seed}"))
    graph = Graph()
    graph.train(graph.dataset("edited", regularisation="class"), "edited", steps=4)
    cache = server.base / "user" / "__sba_cache"

    def run():
        """The adapters so far, and the new entries in the cache."""
        before, untouched = set(cache.glob("*")), (contents(own), contents(other))
        server.run(graph)
        assert (contents(own), contents(other)) == untouched
        return len(list(server.base.glob("output/sba/edited_?????.*"))), len(
            {*cache.glob("*")} - before
        )

    assert run()[0] == 1
    assert run() == (1, 0)
    (own / "a.txt").write_text("edited 9")
    assert run() == (2, 1)
    (other / "c.txt").write_text("edited 8")
    assert run() == (3, 1)
    texture((64, 64), 7).save(own / "b.png")
    assert run() == (4, 2)  # its latent, and its tile on the sheet


def test_a_root_from_extra_model_paths_is_read_and_links_reach_no_further(server, extra_root):
    secret = picture(server.base / "output" / "private" / "secret.png")
    picture(extra_root / "far" / "a.png")
    assert report(server, "far").startswith("Pictures: 1")
    link(server.base / "input" / "to_far", extra_root / "far")
    link(extra_root / "far" / "b.png", secret)
    text = report(server, "to_far")
    assert text.startswith("Pictures: 1")
    assert re.search(r"Skipped b\.png: a link that leaves.*extra_model_paths", text)
    link(server.base / "input" / "to_private", secret.parent)
    assert "to_private" not in str(server.request("/object_info/SBADataset"))
    with pytest.raises(WorkflowError, match="extra_model_paths"):
        report(server, "to_private")


@pytest.mark.parametrize("name", ["../output", "..\\output", "{base}/output", "", "a\0", "a" * 999])
@pytest.mark.parametrize("socket", ["folder", "regularisation"])
@pytest.mark.parametrize("through_a_link", [False, True])
def test_a_folder_elsewhere_is_refused_with_the_remedy(server, name, socket, through_a_link):
    picture(server.base / "output" / "private.png")
    graph, name = Graph(), name.format(base=server.base)
    graph.dataset(**{socket: linked(graph, name) if through_a_link else name})
    with pytest.raises(WorkflowError, match=r"`datasets` in ComfyUI's extra_model_paths\.yaml"):
        server.run(graph)


def test_encoding_can_be_cancelled(server):
    for index in range(300):
        picture(
            server.base / "input" / "many" / f"{index}.png",
            (512, 512),
            (index % 256, index // 256, 0),
        )
    graph, said = Graph(), len(server.log())
    graph.train(graph.dataset("many"), "never", steps=1, hold_out=False)
    job, deadline = server.queue(graph), time.monotonic() + 120
    while not re.search(r"Encoding pictures.*\b[1-9]\d*/300", server.log()[said:]):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    server.request("/interrupt", {})
    with pytest.raises(WorkflowError, match="SBATrain: cancelled"):
        server.wait(job)
    assert "Encoding captions" not in server.log()[said:]


def core_dataset(graph, folder):
    loaded = graph.add("LoadImageTextDataSetFromFolder", folder=folder)
    return graph.add(
        "MakeTrainingDataset", images=loaded[0], texts=loaded[1], vae=graph.vae, clip=graph.clip
    )


@pytest.mark.parametrize("bucketed", [False, True])
def test_comfyuis_own_dataset_nodes_train_the_same_adapter(server, bucketed):
    texture().save(picture(server.base / "input" / "core" / "a.png", caption="a red square"))
    graph, recipe = Graph(), {"steps": 4, "lr": 0.01}
    made = core_dataset(graph, "core")
    if bucketed:
        made = graph.add("ResolutionBucket", latents=made[0], conditioning=made[1])
    theirs = graph.train(None, "core", latents=made[0], conditioning=made[1], **recipe)
    ours = graph.train(graph.dataset("core"), "core", **recipe)
    a, b = (trained(server, graph, node).lora_B[0] for node in (theirs, ours))
    assert a.any() and torch.allclose(a, b, atol=1e-4)


def test_a_list_of_mixed_sizes_trains_as_one_run(server):
    for index, size in enumerate([(64, 64), (128, 64), (100, 72), (64, 64)]):
        picture(
            server.base / "input" / "sizes" / f"{index}.png", size, caption="red, " * 20 * index
        )
    graph = Graph()
    made = core_dataset(graph, "sizes")
    buckets = graph.add("ResolutionBucket", latents=made[0], conditioning=made[1])
    one = graph.add("CLIPTextEncode", clip=graph.clip, text="a red square")[0]
    pairs = [(made[0], made[1]), (buckets[0], buckets[1]), (made[0], one)]
    for index, (latents, conditioning) in enumerate(pairs):
        node = graph.train(
            None, f"sizes{index}", latents=latents, conditioning=conditioning, steps=3, batch_size=2
        )
        assert trained(server, graph, node).lora_B[0].any()


def test_latents_that_cannot_be_trained_are_refused(server):
    def refused(message, latent=None, both=False, combined=False, **more):
        graph = Graph()
        text = graph.add("CLIPTextEncode", clip=graph.clip, text="a")[0]
        if combined:
            text = graph.add("ConditioningCombine", conditioning_1=text, conditioning_2=text)[0]
        if latent:
            more["latents"] = graph.add(latent, width=64, height=64, batch_size=3)[0]
        graph.train(graph.dataset() if both else None, "never", conditioning=text, **more)
        with pytest.raises(WorkflowError, match=message):
            server.run(graph)

    refused("either a dataset, or both")
    refused("either a dataset, or both", "EmptyLatentImage", both=True)
    refused("not SDXL's", "EmptySD3LatentImage")
    refused("3 latents and 2 conditionings", "EmptyLatentImage", combined=True)


def test_two_datasets_train_as_one_and_either_trigger_is_kept(server):
    home = server.base / "input" / "joined"
    for name in ("dog", "cat"):
        picture(home / name / "a.png", (64, 64))
    (home / "cat.toml").write_text("[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'D:/x/cat'")
    info = server.request("/object_info/SBADataset")["SBADataset"]
    assert "joined/cat.toml" in info["input"]["required"]["folder"][1]["options"]
    graph = Graph()
    first = graph.dataset("joined/dog", trigger="zwx")
    both = graph.dataset("joined/cat.toml", trigger="qvk", dataset=first)
    shown = server.run(graph)[both[0]]["text"][0]
    assert '(dog/a.png, cat.toml/cat/a.png), trained with "zwx", "qvk"' in shown
    node = graph.train(both, "joined", steps=2)
    assert trained(server, graph, node).metadata["sba_trigger"] == "zwx, qvk"


def test_any_node_that_turns_a_picture_into_text_can_caption(server):
    home = server.base / "input" / "tagged"
    picture(home / "a.png", (64, 128))
    picture(home / "b.png", caption="its own")
    picture(home / "c.png", (1024, 1024))
    graph = Graph()
    dataset = graph.dataset("tagged", trigger="zwx")
    size = graph.add("GetImageSize", image=graph.add("SBAUncaptionedPictures", dataset=dataset)[0])
    widths = graph.add("PreviewAny", source=size[0])
    node = graph.add("SBAAddCaptions", dataset=dataset, captions=widths[0])
    shown = server.run(graph)
    assert shown[widths.id]["text"] == ["64", "512"]
    assert "Without a caption: 2" in shown[dataset[0]]["text"][0]
    assert "Without a caption" not in shown[node.id]["text"][0]
    graph.add("SBAAddCaptions", dataset=dataset, captions=linked(graph, "one for all"))
    with pytest.raises(WorkflowError, match="2 pictures have no caption, and the tagger gave 1"):
        server.run(graph)
