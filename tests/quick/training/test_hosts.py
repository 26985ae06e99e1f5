"""ComfyUI and diffusers side by side, in this process."""

import json
import shutil
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from support import (
    CPU,
    DATASET,
    MINI,
    fit,
    load_in_comfyui,
    random_adapter,
    random_data,
    read,
    same_weights,
    samples_of,
    texture,
    unet_inputs,
)
from torch.testing import assert_close

from harness.checkpoints import SDXL_UNET, SDXL_VAE, empty_unet
from harness.inprocess import import_comfyui, import_from_pack
from sba_core import UNetAdapter, apply_adapter, load_adapter, save_adapter
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.diffusers.unet import view_of
from sba_core.settings import AdapterSettings, ModelSettings, TrainSettings
from sba_core.training.trainer import Trainer

comfy = import_comfyui()
ComfyBackbone = import_from_pack("nodes.host.backbone").ComfyBackbone
with_adapter = import_from_pack("nodes.host.sampling").with_adapter
PackError = import_from_pack("sba_core").SBAError


@torch.inference_mode()
def comfy_output(model, inputs):
    """The UNet called as a sampler calls it, with the MODEL's wrappers."""
    comfy.model_management.load_models_gpu([model])
    added = inputs["added_cond_kwargs"]
    names = ("height", "width", "crop_h", "crop_w", "target_height", "target_width")
    y = [
        model.model.encode_adm(pooled_output=pooled[None], **dict(zip(names, sizes, strict=True)))
        for pooled, sizes in zip(added["text_embeds"], added["time_ids"].tolist(), strict=True)
    ]
    return model.model.diffusion_model(
        inputs["sample"],
        inputs["timestep"],
        context=inputs["encoder_hidden_states"],
        y=torch.cat(y),
        transformer_options={"wrappers": model.wrappers},
    )


@torch.inference_mode()
def trained(backbone, folder, shape=None, **settings):
    start = UNetAdapter.create(backbone.unet, shape or AdapterSettings(4), seed=0)
    settings = {"steps": 6, "batch_size": 2, "lr": 0.01, "lr_gate": 0.01, **settings}
    return fit(backbone, read(DATASET), Path(mkdtemp(dir=folder)), start=start, **settings)


def test_a_file_from_either_host_gives_the_same_output_in_both(pipeline, unet, tmp_path):
    model, clip, vae = load_in_comfyui()
    shape, inputs = AdapterSettings(4, 3, True, True), unet_inputs()
    backbones = DiffusersBackbone(pipeline, CPU), ComfyBackbone(model, clip, vae)
    outcomes = [trained(backbone, tmp_path, shape) for backbone in backbones]
    assert outcomes[0].losses == pytest.approx(outcomes[1].losses, rel=0.01)
    base = unet(**inputs).sample
    assert_close(comfy_output(model, inputs), base, rtol=1e-4, atol=1e-4)
    for outcome in outcomes:
        with apply_adapter(unet, load_adapter(outcome.path)):
            expected = unet(**inputs).sample
        adapted = with_adapter(model, import_from_pack("sba_core").load_adapter(outcome.path))
        assert_close(comfy_output(adapted, inputs), expected, rtol=1e-4, atol=1e-4)
        assert (expected - base).abs().max() > 0.01


def test_both_hosts_name_the_same_layers_at_full_size():
    with torch.device("meta"):
        theirs = view_of(UNet2DConditionModel(**SDXL_UNET))
    shape = import_from_pack("nodes.host.diffusers_folder").unet_config(SDXL_UNET)
    config = comfy.supported_models.SDXL(shape)
    assert comfy.model_detection.detect_unet_config(
        empty_unet(SDXL_UNET).state_dict(), ""
    ).items() >= (comfy.supported_models.SDXL.unet_config.items())
    model = comfy.model_patcher.ModelPatcher(config.get_model({}, device="meta"), CPU, CPU)
    ours = import_from_pack("nodes.host.unet").view_of_model(model)
    everything = AdapterSettings(1, 1, True, True)
    assert (
        UNetAdapter.create(ours, everything).layers == UNetAdapter.create(theirs, everything).layers
    )
    assert (
        sum(p.numel() for p in UNetAdapter.create(ours, AdapterSettings()).parameters())
        == 30_478_616
    )


def test_checkpointed_equals_plain_and_the_weights_are_only_borrowed(tmp_path):
    model, clip, vae = load_in_comfyui()
    before = {name: (p, p.clone()) for name, p in model.model.named_parameters()}
    on, off = (
        trained(ComfyBackbone(model, clip, vae), tmp_path, checkpointing=mode).adapter
        for mode in ("on", "off")
    )
    assert same_weights(on, off)
    backbone = ComfyBackbone(model, clip, vae)
    backbone.encode_text("")
    with Trainer(backbone, on, random_data((1, 8, 8, 77)), TrainSettings()) as trainer:
        trainer.prepare_unet()
        assert not comfy.model_management.current_loaded_models
        for name, p in model.model.named_parameters():
            assert p.data_ptr() == before[name][0].data_ptr()
    for name, p in model.model.named_parameters():
        assert p is before[name][0]
        assert torch.equal(p, before[name][1])
    assert not comfy.model_management.in_training


def assert_trains_as(pipeline, changed, loaded, folder):
    """The changed MODEL has the pipeline's losses, and not those of the MODEL that was loaded."""
    backbones = (
        DiffusersBackbone(pipeline, CPU),
        ComfyBackbone(changed, *loaded[1:]),
        ComfyBackbone(*loaded),
    )
    expected, ours, bare = (trained(b, folder, steps=4).losses for b in backbones)
    assert ours == pytest.approx(expected, rel=1e-3)
    assert ours != pytest.approx(bare, rel=1e-2)


def test_training_sees_an_adapter_that_is_already_on_the_model(pipeline, tmp_path):
    earlier = random_adapter(pipeline.unet)
    save_adapter(earlier, tmp_path / "earlier.safetensors")
    model, clip, vae = load_in_comfyui()
    with torch.inference_mode():  # where a move to the card and back replaces every tensor
        moved = load_adapter(tmp_path / "earlier.safetensors").double().float()
    stacked = with_adapter(model, moved, 8.0)
    apply_adapter(pipeline.unet, earlier, 8.0)
    assert_trains_as(pipeline, stacked, (model, clip, vae), tmp_path)


def test_training_sees_a_lora_that_is_already_on_the_model(pipeline, tmp_path):
    layer, up, down = "up_blocks.1.attentions.1.proj_out", torch.randn(64, 2), torch.randn(2, 64)
    model, clip, vae = load_in_comfyui()
    lora = {f"unet.{layer}.lora_B.weight": up, f"unet.{layer}.lora_A.weight": down}
    with torch.inference_mode():
        patched, _ = comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0)
    pipeline.unet.get_submodule(layer).weight.data += up @ down
    assert_trains_as(pipeline, patched, (model, clip, vae), tmp_path)


@pytest.mark.parametrize(
    "caption", ["", "a red circle", "poster (year:2019) wow! embedding:x", "a blue square, " * 40]
)
def test_both_hosts_encode_a_caption_as_the_same_literal_text(pipeline, caption):
    ours = ComfyBackbone(*load_in_comfyui()).encode_text(caption)
    theirs = DiffusersBackbone(pipeline, CPU).encode_text(caption)
    assert_close(tuple(ours), tuple(theirs), rtol=1e-4, atol=1e-4)


def test_the_real_vae_gives_both_hosts_the_same_latents_for_an_fp16_model(new_pipeline, tmp_path):
    image = texture((64, 64))
    image.save(tmp_path / "a.png")
    real = AutoencoderKL.from_pretrained(SDXL_VAE).requires_grad_(False)
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    expected = real.encode(pixels).latent_dist.mean[0] * 0.13025
    assert 0.5 < expected.std() < 2

    pipeline = new_pipeline(torch.float16)
    pipeline.vae = real.half()
    model, clip, _ = load_in_comfyui(dtype="fp16")
    with torch.inference_mode():
        weights = load_file(hf_hub_download(SDXL_VAE, "sdxl_vae.safetensors"))
        vae = comfy.sd.VAE(weights, dtype=torch.float16)
    theirs, ours = (
        samples_of(backbone, read(tmp_path))[0].latent
        for backbone in (DiffusersBackbone(pipeline, CPU), ComfyBackbone(model, clip, vae))
    )
    assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    assert_close(ours, expected, rtol=0.02, atol=0.02)  # the weights were rounded to fp16
    assert (
        {p.dtype for p in vae.first_stage_model.parameters()} == {vae.vae_dtype} == {torch.float16}
    )


@pytest.mark.parametrize(("dtype", "computed"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_comfyui_trains_in_16_bits(tmp_path, dtype, computed):
    exact, rounded, seen = (
        ComfyBackbone(*load_in_comfyui()),
        ComfyBackbone(*load_in_comfyui(dtype=dtype)),
        set(),
    )
    rounded.unet.module.out.register_forward_hook(lambda _, __, y: seen.add(y.dtype))
    exact, rounded = (
        trained(backbone, tmp_path, steps=3, batch_size=1) for backbone in (exact, rounded)
    )
    assert seen == {computed}
    assert rounded.adapter.lora_B[0].any()
    assert 0 < min(rounded.losses) <= max(rounded.losses) < 2 * max(exact.losses)


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(MINI, tmp_path / "model"))


def test_both_hosts_read_a_v_prediction_schedule(folder):
    file = folder / "scheduler" / "scheduler_config.json"
    changes = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))
    ours = ComfyBackbone(*load_in_comfyui(folder=folder)).schedule
    theirs = DiffusersBackbone.load(folder, ModelSettings()).schedule
    assert ours.v_prediction and theirs.v_prediction
    assert_close(ours.alphas_cumprod, theirs.alphas_cumprod)
    assert ours.alphas_cumprod[-1] < 1e-6


@pytest.mark.parametrize("part", ["unet", "vae", "text_encoder_2"])
def test_a_folder_that_lacks_a_weight_is_refused(folder, part):
    (file,) = (MINI / part).glob("*.safetensors")
    save_file(dict(sorted(load_file(file).items())[1:]), folder / part / file.name)
    with pytest.raises(PackError, match="lacks the weight"):
        load_in_comfyui(folder=folder)


def test_a_folder_of_fp16_variants_loads_in_both_hosts(folder, unet):
    for file in list(folder.glob("*/*.safetensors")):
        file.rename(file.with_suffix(".fp16.safetensors"))
    expected = unet(**unet_inputs()).sample
    assert_close(
        comfy_output(load_in_comfyui(folder=folder)[0], unet_inputs()),
        expected,
        rtol=1e-4,
        atol=1e-4,
    )
    assert same_weights(
        DiffusersBackbone.load(folder, ModelSettings("fp32")).unet.module.cpu(), unet
    )


def test_with_dynamic_vram_on_the_loader_still_gives_one_number_format(monkeypatch):
    """As on NVIDIA cards, where linear layers would keep the miniature's fp16."""
    monkeypatch.setattr("comfy.utils.load_torch_file", load_file)  # its own needs the card's driver
    monkeypatch.setattr("comfy.memory_management.aimdo_enabled", True)
    model = load_in_comfyui("bf16")[0]
    assert {p.dtype for p in model.model.diffusion_model.parameters()} == {torch.bfloat16}
