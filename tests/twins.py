"""An SBA and a LoRA that compute the same, and workflows that must give the same with either.

As SiLU(h) - SiLU(-h) = h, an SBA can be built that equals a LoRA.
"""

from itertools import count

import torch
from safetensors.torch import save_file
from support import random_adapter

from harness.graph import Graph
from sba_core import UNetAdapter, save_adapter

_FRESH = count(1)


def install_twins(server, unet, name, seed=0):
    """An SBA and a LoRA of one name, which compute the same."""
    layers, lora = random_adapter(unet, seed).layer_tensors(), {}
    for layer, tensors in layers.items():
        A, B = tensors["lora_A"].clone(), tensors["lora_B"].clone()
        key = "lora_unet_" + layer.replace(".", "_")
        lora |= {f"{key}.lora_down.weight": A, f"{key}.lora_up.weight": B}
        tensors |= {"lora_A": torch.cat([A, -A]), "lora_B": torch.cat([B, -B], 1)}
        tensors["basis_bank"] = torch.eye(2 * len(A)).expand(3, -1, -1)
    save_adapter(UNetAdapter(layers), server.base / f"models/sba/{name}.safetensors")
    (server.base / "models/loras").mkdir(exist_ok=True)
    save_file(lora, server.base / f"models/loras/{name}.safetensors")


def sba(graph, model, name="twin"):
    return graph.load_adapter(f"{name}.safetensors", model=model)[0]


def lora(graph, model, name="twin", node="LoraLoaderModelOnly"):
    return graph.add(node, model=model, lora_name=f"{name}.safetensors", strength_model=1.0)[0]


def bare(_, model):
    return model


def text(graph, prompt="a red circle"):
    """Never from ComfyUI's cache: CLIP ignores the spaces."""
    return graph.text(prompt + " " * next(_FRESH))


def sample(graph, model, **inputs):
    return graph.sample(model, "", **{"steps": 3, "positive": text(graph), **inputs})


def near(a, b, scale):
    return (a - b).norm() < 0.01 * scale


def check(server, workflow, graph=None, lora=lora, name="twin"):
    """`workflow(graph, adapt)` gives a latent, and is run without, with and again without."""
    graph = graph or Graph()
    ways = [bare, lambda *a: sba(*a, name), bare, lambda *a: lora(*a, name)]
    before, ours, after, expected = (server.latents(graph, workflow(graph, way))[0] for way in ways)
    effect = (expected - before).norm()
    assert effect > 0.01 * before.norm()
    assert near(ours, expected, effect)
    assert torch.equal(after, before)
    return before


def patch(node, **inputs):
    return lambda graph, model: graph.add(node, model=model, **inputs)[0]


def around(patched, first):
    def workflow(graph, adapt):
        inner, outer = (patched, adapt) if first else (adapt, patched)
        return sample(graph, outer(graph, inner(graph, graph.model)))

    return workflow
