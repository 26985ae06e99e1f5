"""`sba sample`, and the three kinds of model that the commands take."""

import os
import shutil
import socket
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import MINI, SBA, locked_adapter, picture, pixels, random_adapter

from harness.graph import Graph
from sba_core import SBAError, load_adapter, save_adapter
from sba_core.cli import main
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.settings import ModelSettings

QUICK = ["--steps", "4", "--cfg", "3", "--width", "64", "--height", "64"]


def sampled(output, *options, model=MINI):
    line = ["sample", "--model", model, "--output", output, *QUICK, *options]
    assert main(list(map(str, line))) == 0
    return pixels(output) if output.exists() else None


def by_the_nodes(server, graph, model, prompt, **settings):
    node = graph.picture(graph.sample(model, prompt, 64, steps=4, scheduler="simple", **settings))
    return pixels(server.picture(server.run(graph)[node.id]))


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


def test_a_single_file_trains_with_no_network_and_samples_as_in_comfyui(
    server, narrow_checkpoint, tmp_path, monkeypatch
):
    folder = picture(tmp_path / "one" / "a.png", (64, 64), caption="a red square").parent
    path = server.base / "models" / "sba" / "from_the_command.safetensors"
    options = ["--prompt", "a red square!", "--adapter", path]
    with monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It went online."))
        line = ["train", "--model", narrow_checkpoint, "--dataset", folder, "--steps", 2]
        line += ["--lr", 0.01, "--output", tmp_path / "a.safetensors"]
        assert main(list(map(str, line))) == 0
        shutil.copy(tmp_path / "a.safetensors", path)
        ours = sampled(tmp_path / "a.png", *options, model=narrow_checkpoint)
    assert load_adapter(path).metadata["sba_base_model"] == "narrow.safetensors"
    graph = Graph(narrow_checkpoint.name, dtype="fp32")
    theirs = by_the_nodes(server, graph, graph.load_adapter(path.name)[0], "a red square!")
    server.request("/free", {"unload_models": True, "free_memory": True})
    assert ours.std() > 10 and abs(ours - theirs).mean() < 0.5


def test_a_single_files_marks_and_faults_are_read(narrow_checkpoint, tmp_path):
    weights, mark = load_file(narrow_checkpoint), torch.zeros(0)

    def loaded(without="\0", **more):
        kept = {key: tensor for key, tensor in weights.items() if without not in key}
        (path := tmp_path / "a.safetensors").unlink(missing_ok=True)
        save_file(kept | more, path)
        return DiffusersBackbone.load(path, ModelSettings())

    schedule = loaded(v_pred=mark, ztsnr=mark.clone()).schedule
    assert schedule.describe() == "v-prediction and zero terminal SNR"
    for message, changes in {
        "holds no VAE": {"without": "first_stage_model"},
        "EDM": {"edm_mean": mark},
        "lacks the weight": {"without": "resblocks.7.ln_1"},
        "departs from SDXL's layout": {"without": "output_blocks.0.1.transformer_blocks.4"},
    }.items():
        with pytest.raises(SBAError, match=message):
            loaded(**changes)


def test_a_hub_id_is_read_from_the_hubs_cache_or_refused_in_one_line(tmp_path):
    cached, commit = tmp_path / "hub" / "models--someone--mini", "0" * 40
    shutil.copytree(MINI, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    offline = os.environ | {"HF_HUB_CACHE": str(cached.parent), "HF_HUB_OFFLINE": "1"}

    def run(model, env):
        line = [SBA, "sample", "--model", model, "--output", "a.png", *QUICK]
        return subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert "Hugging Face did not give it" in run("someone/else", offline).stderr.splitlines()[-1]
    refused = run("stabilityai/sdxl-vae", os.environ).stderr.splitlines()[-1]
    assert "stabilityai/sdxl-vae is not a diffusers model folder" in refused
    assert run("someone/mini", offline).returncode == 0
    assert (pixels(tmp_path / "a.png") == sampled(tmp_path / "b.png")).all()
