"""The nodes on a checkpoint file of SDXL's layout."""

import pytest
import torch
from support import NEW_ADAPTER, picture, random_adapter, sample, saved

from harness.graph import Graph
from harness.server import WorkflowError
from sba_core import load_adapter, save_adapter


@pytest.fixture(scope="module")
def checkpoint(server, narrow_checkpoint):
    yield narrow_checkpoint.name
    server.request("/free", {"unload_models": True, "free_memory": True})


@pytest.fixture(scope="module")
def installed(server, shared_pipeline):
    """An adapter for the miniature."""
    path = server.base / "models" / "sba" / "for_the_miniature.safetensors"
    save_adapter(random_adapter(shared_pipeline.unet), path)
    return path.name


@pytest.mark.parametrize("stock", [True, False])
def test_a_checkpoint_file_trains_and_samples_behind_either_loader(
    server, checkpoint, installed, stock
):
    picture(server.base / "input" / "one" / "a.png", (64, 64), caption="a red square")
    graph = Graph(checkpoint, stock)
    (before,) = server.latents(graph, sample(graph, graph.model, steps=1))
    node = graph.train(graph.dataset("one"), "narrow", steps=2, lr=0.01)
    path = saved(server, server.run(graph)[node.id])
    assert load_adapter(path).metadata["sba_base_model"] == checkpoint
    models = graph.model, graph.load_adapter(path.name)[0]
    after, adapted = server.latents(graph, *(sample(graph, model, steps=1) for model in models))
    assert torch.equal(after, before)
    assert adapted.isfinite().all() and not torch.allclose(adapted, before, atol=0.01)

    new = graph.add("SBAInject", model=graph.model, **NEW_ADAPTER)[0]
    applied = graph.add("SBAApply", model=graph.model, adapter=new, strength=1.0)[0]
    save = graph.add("SBASave", adapter=new, name="narrow_new")
    assert load_adapter(saved(server, server.run(graph)[save.id])).rank == NEW_ADAPTER["rank"]
    assert torch.equal(server.latents(graph, sample(graph, applied, steps=1))[0], before)

    with pytest.raises(WorkflowError, match="made for another model"):
        server.latents(graph, sample(graph, graph.load_adapter(installed)[0]))
