"""A checkpoint of SDXL's own layout on a card, in a ComfyUI that has no pack but this one."""

import shutil

import torch
from on_card import card_to_simulate
from support import pixels, saved, texture

from harness.graph import Graph
from harness.server import running_server


def test_train_in_cuda_graphs_and_make_three_pictures_with_unloads_between(
    narrow_checkpoint, tmp_path
):
    with running_server(tmp_path, simulated=card_to_simulate()) as server:
        shutil.copy(narrow_checkpoint, tmp_path / "models" / "checkpoints")
        (tmp_path / "input" / "photos").mkdir()
        for seed, size in enumerate([(64, 64), (128, 64)]):
            texture(size, seed).save(tmp_path / "input" / "photos" / f"{seed}.jpg")
        graph = Graph(narrow_checkpoint.name, stock=True)
        node = graph.train(graph.dataset("photos"), "a", steps=4, lr=0.01, cuda_graphs=True)
        shown = server.run(graph)[node.id]
        assert "With CUDA graphs" in shown["text"][0]
        assert "DynamicVRAM support detected and enabled" in server.log()

        def picture(strength):
            graph = Graph(narrow_checkpoint.name, stock=True)
            model = graph.load_adapter(saved(server, shown).name, strength)[0]
            latent = graph.sample(model, "a photo", 64, steps=2)
            graph.run_again(latent[0])
            node = graph.picture(latent)
            made = pixels(server.picture(server.run(graph)[node.id]))
            server.free()
            return torch.tensor(made, dtype=torch.float32)

        first, second, third, base = map(picture, (1.0, 1.0, 1.0, 0.0))
    effect = (first - base).abs().mean()
    assert effect > 2
    assert max((first - other).abs().mean() for other in (second, third)) < effect / 10
