"""Exporting a LoRA, and `sba inspect`."""

import re

import torch
from PIL import Image
from safetensors.torch import load_file
from support import MINI, load_in_comfyui, locked_adapter, random_adapter, unet_inputs
from torch.testing import assert_close

from harness.checkpoints import SDXL_UNET
from harness.inprocess import import_comfyui, import_from_pack
from sba_core import save_adapter
from sba_core.adapter import inspection, lora_fit
from sba_core.adapter.lora_export import export_lora, kohya_names
from sba_core.adapter.unet import select_layers
from sba_core.cli import main
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.diffusers.unet import view_of
from sba_core.settings import AdapterSettings, ExportSettings

CPU, EVERYWHERE = torch.device("cpu"), {"inject_into_ffn": True, "inject_into_resnet": True}
QUICK = ExportSettings("a red circle", size=64, steps=3)


def test_the_names_are_those_of_sdxls_own_checkpoint(unet):
    with torch.device("meta"):
        view = view_of(type(unet).from_config(dict(SDXL_UNET)))
    shape = import_from_pack("nodes.host.diffusers_folder").unet_config(SDXL_UNET)
    theirs = import_comfyui().utils.unet_to_diffusers(shape)
    names = kohya_names(select_layers(view, AdapterSettings(**EVERYWHERE)), view.linears)
    assert len(names) > 700
    for layer, name in names.items():
        assert f"{name}_weight" == "lora_unet_" + theirs[f"{layer}.weight"].replace(".", "_")


def test_an_adapter_that_is_linear_is_exported_all_but_exactly(new_backbone, unet):
    adapter = random_adapter(unet)
    with torch.no_grad():
        adapter.gate_weight.zero_()
        for A, B in zip(adapter.lora_A, adapter.lora_B, strict=True):
            A /= 1000  # near zero, SiLU is a straight line
            B *= 1000
    assert lora_fit.fit_lora(new_backbone(), adapter, "a red circle", (64, 64), QUICK).error < 0.01


def test_fitting_in_several_turns_gives_the_same_lora(new_pipeline, unet, monkeypatch):
    def fitted():
        backbone = DiffusersBackbone(new_pipeline(), CPU)
        return lora_fit.fit_lora(backbone, random_adapter(unet), "a", (64, 64), QUICK, seen.append)

    seen = []
    whole = fitted()
    monkeypatch.setattr(lora_fit, "_ROOM", 300_000)
    assert_close(fitted(), whole)
    assert seen[-1].done == seen[-1].total > seen[0].total


def test_both_hosts_load_the_lora_that_was_measured(new_pipeline, pipeline, tmp_path):
    adapter, path = random_adapter(pipeline.unet, **EVERYWHERE), tmp_path / "lora.safetensors"
    export_lora(DiffusersBackbone(new_pipeline(), CPU), adapter, path, QUICK)
    backbone = DiffusersBackbone(new_pipeline(), CPU)
    lora, _ = lora_fit.fit_lora(backbone, adapter, QUICK.prompt, (64, 64), QUICK)
    base = pipeline.unet(**unet_inputs()).sample
    with lora_fit.applied(lora, view_of(pipeline.unet)):
        expected = pipeline.unet(**unet_inputs()).sample
    pipeline.load_lora_weights(path)
    assert_close(pipeline.unet(**unet_inputs()).sample, expected, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(base, expected, atol=1e-2)

    model, clip, _ = load_in_comfyui()
    with torch.inference_mode():
        model, _ = import_comfyui().sd.load_lora_for_models(model, None, load_file(path), 1.0, 0)
    theirs, given = (
        import_from_pack("nodes.host.backbone").ComfyBackbone(model, clip),
        unet_inputs(),
    )
    *arguments, added = given.values()
    with theirs.denoising(whole=True), torch.inference_mode():
        assert_close(theirs.predict(*arguments, *added.values()), expected, rtol=1e-3, atol=1e-3)


def test_the_picture_shows_the_gates_that_sampling_uses(new_backbone, unet):
    backbone, adapter = new_backbone(), random_adapter(unet)
    pooled = backbone.encode_prompt("a red circle").pooled
    with torch.inference_mode():
        shown = inspection.shares(adapter, backbone, pooled)
        z = torch.cat([unet.time_embedding(unet.time_proj(torch.tensor([999])))[0], pooled])
    own = [t for name, t in adapter.layer_tensors().items() if name.startswith("mid_block")]
    shares = [(t["gate.weight"] @ z + t["gate.bias"]).softmax(0) for t in own]
    assert_close(shown["middle"][0], torch.stack(shares).mean(0), rtol=1e-4, atol=1e-4)


def test_the_commands(shared_pipeline, tmp_path, capsys):
    path, lora, picture = (tmp_path / name for name in ("a.safetensors", "b.safetensors", "c.png"))
    notes = {"note": "\x1b[2J初音", "sba_recipe": "[1]"}
    save_adapter(locked_adapter(shared_pipeline, "zwx"), path, notes)

    def run(*arguments, code=0):
        assert main(list(map(str, arguments))) == code
        return capsys.readouterr()[code]

    said = run("inspect", path)
    assert "Locked to its trigger" in said and "初音" in said and "\x1b" not in said
    assert "need --model" in run("inspect", path, "--prompt", "a", code=1)
    said = run("inspect", path, "--model", MINI, "--prompt", "a zwx", "--picture", picture)
    assert "lock is open" in said and Image.open(picture).width > 500

    export = "export-lora", path, "--model", MINI, "--output", lora, "--size", 64, "--steps", 3
    assert int(re.search(r"by (\d+)%", run(*export))[1]) < 50
    assert all(key.startswith("lora_unet_") for key in load_file(lora))
    assert "exists already" in run(*export, code=1)
