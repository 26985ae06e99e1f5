"""The nodes on a real ComfyUI server."""

import json
from itertools import count

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from support import NEW_ADAPTER, random_adapter, same_weights, sample, saved

from harness.checkpoints import NARROW_UNET, empty_unet, random_unet_weights
from harness.graph import Graph
from harness.server import WorkflowError
from sba_core import load_adapter, save_adapter


def install(server, adapter, name):
    save_adapter(adapter, server.base / "models" / "sba" / name)
    return name


@pytest.fixture(scope="module")
def base(server):
    graph = Graph()
    return server.latents(graph, sample(graph, graph.model))[0]


@pytest.fixture(scope="module")
def installed(server, shared_pipeline):
    return install(server, random_adapter(shared_pipeline.unet), "styles/random.safetensors")


def base_is_unchanged(server, base):
    graph = Graph()
    return torch.equal(server.latents(graph, sample(graph, graph.model))[0], base)


def test_every_node_has_tooltips_and_a_help_page(server):
    nodes = {k: v for k, v in server.request("/object_info").items() if k.startswith("SBA")}
    names = ("LoadSDXL", "Inject", "Dataset", "Train", "Save", "Loader", "Apply")
    names += ("Inspect", "ExportLoRA", "UncaptionedPictures", "AddCaptions")
    assert set(nodes) == {f"SBA{name}" for name in names}
    for node, info in nodes.items():
        page = (server.base / f"custom_nodes/ComfyUI-SBA/web/docs/{node}.md").read_text("utf-8")
        inputs = {**info["input"]["required"], **info["input"].get("optional", {})}
        for name, (_, options) in inputs.items():
            assert options["tooltip"]
            assert f"`{name}`" in page, node
    assert list(nodes["SBALoader"]["input"]["required"]) == ["model", "adapter_name", "strength"]
    assert nodes["SBALoader"]["output"] == ["MODEL", "SBA_ADAPTER", "STRING", "CLIP"]


def test_a_new_adapter_and_strength_0_change_nothing(server, base, installed):
    graph = Graph()
    new = graph.add("SBAInject", model=graph.model, **NEW_ADAPTER)[0]
    models = (
        graph.add("SBAApply", model=graph.model, adapter=new, strength=1.0)[0],
        graph.load_adapter(installed, strength=0.0)[0],
    )
    for latent in server.latents(graph, *(sample(graph, model) for model in models)):
        assert torch.equal(latent, base)


def test_a_sibling_branch_stays_unadapted(server, base, installed):
    graph = Graph()
    adapted = graph.load_adapter(installed)[0]
    links = [sample(graph, model) for model in (adapted, graph.model, adapted, graph.model)]
    first, plain, again, plain_again = server.latents(graph, *links)
    assert torch.equal(plain, base) and torch.equal(plain_again, base)
    assert torch.equal(first, again)
    assert not torch.allclose(first, base, atol=0.01)


def switched(unet, opening, closing):
    """An adapter whose gates choose a zero basis, and so do nothing, on the `closing` side."""
    adapter = random_adapter(unet, num_bases=2).requires_grad_(False)
    direction = 1000 * (opening - closing) / (opening - closing).square().sum()
    for p in (adapter.gate_weight, adapter.gate_bias, adapter.basis_bank[:, 1]):
        p.zero_()
    adapter.gate_weight[:, 0] = direction
    adapter.gate_bias[:, 0] = -direction @ (opening + closing) / 2
    return adapter


@pytest.mark.parametrize("through", ["timestep", "prompt"])
def test_the_gates_follow(server, shared_pipeline, through):
    unet, z = shared_pipeline.unet, torch.zeros(2, 256 + 32)
    if through == "timestep":  # one step from timestep 999, and one from about 100
        cases = [{"denoise": 1.0}, {"denoise": 0.1}]
        z[:, :256] = unet.time_embedding(unet.time_proj(torch.tensor([999, 99]))).detach()
    else:
        cases = [{"prompt": "a red circle"}, {"prompt": "a blue square"}]
        z[:, 256:] = shared_pipeline.encode_prompt([c["prompt"] for c in cases])[2].detach()
    graph = Graph()
    adapted = graph.load_adapter(install(server, switched(unet, *z), f"{through}.safetensors"))[0]
    once = {"steps": 1, "cfg": 1.0, "scheduler": "simple"}
    links = [sample(graph, m, **case, **once) for case in cases for m in (graph.model, adapted)]
    plain_open, adapted_open, plain_shut, adapted_shut = server.latents(graph, *links)
    assert not torch.allclose(adapted_open, plain_open, atol=0.01)
    assert torch.equal(adapted_shut, plain_shut)


def test_three_nodes_train_and_the_loader_gives_the_same_picture(server, base):
    graph = Graph()
    node = graph.train(graph.dataset(trigger="zwx"), "looks/three", steps=8, lr=0.01)
    workflow = {"nodes": [{"widgets_values": [r"C:\Users\Someone\notes"]}]}
    path = saved(
        server, server.run(graph, extra_data={"extra_pnginfo": {"workflow": workflow}})[node.id]
    )
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert json.loads(metadata["prompt"])[node.id]["class_type"] == "SBATrain"
    assert json.loads(metadata["workflow"]) == {"nodes": [{"widgets_values": ["(path removed)"]}]}
    assert metadata["sba_base_model"] == "mini_sdxl"

    loader = graph.load_adapter(r"looks\three_00001.safetensors")  # as Windows would save the name
    trigger = graph.add("PreviewAny", source=loader[2])
    assert server.run(graph)[trigger.id]["text"] == ["zwx"]
    direct, loaded = server.latents(graph, *(sample(graph, m[0], "zwx") for m in (node, loader)))
    (bare,) = server.latents(graph, sample(graph, graph.model, "zwx"))
    assert torch.equal(direct, loaded)
    assert not torch.allclose(direct, bare, atol=0.01)
    assert list(path.parent.glob("*.safetensors")) == [path]  # queuing again did not train again
    assert base_is_unchanged(server, base)


def test_the_node_fits_a_memory_limit_says_how_and_leaves_the_model_alone(server, base):
    runs = count()

    def trained(**settings):
        graph = Graph()
        node = graph.train(
            graph.dataset(), f"fitted {next(runs)}", steps=2, batch_size=8, **settings
        )
        return server.run(graph)[node.id]["text"][0]

    assert "as loaded. Recomputing nothing" in trained()
    assert "as loaded. Recomputing the norms" in trained(memory_limit=0.028)
    assert "in 8 bits" in trained(precision="8", compile="off")
    assert "in 8 bits" in server.log()
    with pytest.raises(WorkflowError, match=r"8 at 128 x 128 px does not fit.*lower batch_size"):
        trained(memory_limit=0.005)
    assert base_is_unchanged(server, base)


def test_inject_train_and_save_leave_their_inputs_alone(server):
    graph = Graph()
    new = graph.add("SBAInject", model=graph.model, **NEW_ADAPTER)[0]
    trained = graph.train(graph.dataset(), "chain", adapter=new, steps=2)
    saves = [graph.add("SBASave", adapter=link, name="chain") for link in (trained[1], new)]
    shown = server.run(graph)
    paths = [saved(server, shown[node.id]) for node in (trained, *saves)]
    first, copy, untrained = map(load_adapter, paths)
    assert len(set(paths)) == 3
    assert same_weights(first, copy) and first.rank == 4
    assert first.lora_B[0].any() and not untrained.lora_B[0].any()


def test_a_loaded_adapter_that_is_trained_further_counts_once(server, installed):
    graph = Graph()
    loader, dataset = graph.load_adapter(installed), graph.dataset()
    nodes = [
        graph.train(dataset, "further", model=model, adapter=loader[1], steps=2)
        for model in (graph.model, loader[0])
    ]
    links = [sample(graph, node[0]) for node in (*nodes, loader)]
    from_base, from_loader, untrained = server.latents(graph, *links)
    assert torch.equal(from_base, from_loader)
    assert not torch.equal(from_base, untrained)
    graph = Graph()
    assert torch.equal(
        server.latents(graph, sample(graph, graph.load_adapter(installed)[0]))[0], untrained
    )


def test_wrong_files_are_named_and_left_as_they_are(server, base, installed):
    folder = server.base / "models" / "sba"
    save_file({"lora_unet_a.lora_up.weight": torch.ones(2, 2)}, folder / "lora.safetensors")
    (folder / "cut.safetensors").write_bytes((folder / installed).read_bytes()[:-100])
    before = {path: path.read_bytes() for path in folder.glob("*.safetensors")}
    for name, message in [
        ("lora.safetensors", "lora.safetensors is a LoRA"),
        ("cut.safetensors", "cut.safetensors is cut off"),
        ("gone.safetensors", "no adapter named gone.safetensors"),
        ("../sba/cut.safetensors", "no adapter named"),
    ]:
        graph = Graph()
        with pytest.raises(WorkflowError, match=message):
            server.latents(graph, sample(graph, graph.load_adapter(name)[0]))
    assert {path: path.read_bytes() for path in folder.glob("*.safetensors")} == before
    assert base_is_unchanged(server, base)


@pytest.mark.parametrize(
    ("folder", "name", "message"),
    [
        ("empty", "a", "empty has no picture to train on. The folder is empty"),
        ("demo/dataset", "../a", "cannot be a file's name"),
        ("demo/dataset", "/a", "cannot be a file's name"),
        ("demo/dataset", "C:a", "cannot be a file's name"),
    ],
)
def test_bad_folders_and_names_are_refused(server, folder, name, message):
    (server.base / "input" / "empty").mkdir(exist_ok=True)
    graph = Graph()
    graph.train(graph.dataset(folder), name, steps=1)
    with pytest.raises(WorkflowError, match=message):
        server.run(graph)


def test_a_schedule_that_cannot_be_trained_is_refused(server):
    graph = Graph()
    lcm = graph.add("ModelSamplingDiscrete", model=graph.model, sampling="lcm", zsnr=False)[0]
    graph.train(graph.dataset(), "lcm", model=lcm, steps=1)
    with pytest.raises(WorkflowError, match="noise schedule"):
        server.run(graph)


@pytest.mark.parametrize("stock", [True, False])
def test_a_model_that_is_not_sdxl_is_refused(server, installed, stock):
    path = server.base / "models/checkpoints/sd15.safetensors"
    if not path.exists():
        shape = {**NARROW_UNET, "transformer_layers_per_block": 1, "cross_attention_dim": 768}
        unet = empty_unet({**shape, "use_linear_projection": False}, num_classes=None)
        save_file(random_unet_weights(unet), path)
    graph = Graph(path.name, stock)
    graph.add("SBASave", adapter=graph.load_adapter(installed)[1], name="never")
    with pytest.raises(WorkflowError, match="not SDXL: ComfyUI loaded it as SD15"):
        server.run(graph)
