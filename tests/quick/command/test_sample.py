"""`sba sample`."""

import pytest
from support import (
    CPU,
    MINI,
    by_the_nodes,
    load_in_comfyui,
    locked_adapter,
    pixels,
    random_adapter,
    sampled,
)
from torch.testing import assert_close

from harness.graph import Graph
from harness.inprocess import import_from_pack
from sba_core import save_adapter
from sba_core.cli import main
from sba_core.diffusers.backbone import DiffusersBackbone


@pytest.mark.parametrize(
    "steering", [{}, {"up": 0.5, "blocks": "middle=2"}, {"start": 0.2, "ramp": "fall"}]
)
def test_sample_gives_the_pixels_of_the_nodes(server, pipeline, tmp_path, steering):
    graph, paths = Graph(), [server.base / f"models/sba/cli_{n}.safetensors" for n in "ab"]
    save_adapter(random_adapter(pipeline.unet, 7), paths[0])
    save_adapter(locked_adapter(pipeline, "zwx", 8), paths[1])
    model = graph.model
    for path, strength in zip(paths, (4.0, 8.0), strict=True):
        adapter = graph.load_adapter(path.name)[1]
        model = graph.add("SBAApply", model=model, adapter=adapter, strength=strength, **steering)[
            0
        ]
    options = [word for name, value in steering.items() for word in (f"--{name}", value)]
    options += ["--prompt", "zwx, a red circle", "--negative", "a cross", "--seed", 5]
    ours = sampled(tmp_path / "a.png", *options, "--adapter", *paths, "--strength", 4, 8)
    theirs = by_the_nodes(
        server, graph, model, "zwx, a red circle", seed=5, negative=graph.text("a cross")
    )
    assert abs(ours - theirs).max() <= 1
    assert abs(ours - sampled(tmp_path / "base.png", *options)).max() > 5


def test_sample_says_when_a_lock_is_shut_numbers_its_pictures_and_overwrites_none(
    pipeline, tmp_path, capsys
):
    save_adapter(locked_adapter(pipeline, "zwx"), path := tmp_path / "a.safetensors")
    base = sampled(tmp_path / "base.png", "--seed", 4, "--cfg", 1)
    options = ["--adapter", path, "--seed", 3, "--cfg", 1, "--pictures", 2]
    sampled(tmp_path / "new" / "a.png", *options)
    assert "lacks 'zwx'" in capsys.readouterr().out
    assert (pixels(tmp_path / "new" / "a_4.png") == base).all()
    sampled(tmp_path / "b.png", *options, "--force-open")
    assert (pixels(tmp_path / "b_4.png") != base).any()
    for more, message in [
        (options, "a_3.png exists already"),
        (["--adapter", path, "--strength", 1, 2], "one for each"),
        (["--adapter", path, "--strength", "nan"], "finite"),
    ]:
        line = ["sample", "--model", MINI, "--output", tmp_path / "new" / "a.png", *more]
        assert main(list(map(str, line))) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "prompt",
    [
        "(red:1.3) circle",
        r"a ((red) circle:0.7), (blue), saber \(fate\) :) (open",
        "a circle, " * 24 + "(on a blue background:1.4), (a: -0.5 ) (b:c)",
    ],
    ids=["weight", "nested", "across chunks"],
)
def test_weights_in_a_prompt_are_comfyuis(pipeline, prompt):
    comfyui = import_from_pack("nodes.host.backbone").ComfyBackbone(*load_in_comfyui())
    ours = DiffusersBackbone(pipeline, CPU).encode_prompt(prompt)
    assert_close(tuple(ours), tuple(comfyui.encode_prompt(prompt)), rtol=1e-3, atol=1e-3)


def test_a_trigger_in_the_negative_opens_nothing_and_embeddings_are_named(
    pipeline, tmp_path, capsys
):
    save_adapter(locked_adapter(pipeline, "zwx"), path := tmp_path / "a.safetensors")
    options = ["--prompt", "embedding:zwx a circle", "--negative", "zwx"]
    base = sampled(tmp_path / "base.png", *options)
    assert (sampled(tmp_path / "a.png", *options, "--adapter", path) == base).all()
    assert "loads no embeddings" in capsys.readouterr().out
