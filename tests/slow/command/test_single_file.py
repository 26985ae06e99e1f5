"""The command on a checkpoint file of SDXL's layout."""

import shutil
import socket

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import by_the_nodes, picture, sampled

from harness.graph import Graph
from sba_core import SBAError, load_adapter
from sba_core.cli import main
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.settings import ModelSettings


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
