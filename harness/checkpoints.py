"""Checkpoint files for ComfyUI: the miniature, or any shape with seeded random weights."""

import multiprocessing
from argparse import ArgumentParser
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from sba_core.diffusers.folder import SDXL, read_config
from sba_core.settings import ModelSettings

from .environment import ROOT
from .graph import MINIATURE
from .inprocess import import_comfyui, import_from_pack

SDXL_VAE = "stabilityai/sdxl-vae"
SDXL_VAE_SHAPE = read_config(SDXL / "vae" / "config.json")
SDXL_UNET = read_config(SDXL / "unet" / "config.json")
# The smallest shape that ComfyUI's stock loader takes for SDXL.
NARROW_UNET = {
    **SDXL_UNET,
    "block_out_channels": [320, 320, 320],
    "layers_per_block": 1,
    "transformer_layers_per_block": [1, 2, 5],
    "attention_head_dim": 5,
}


def add_shape_option(parser: ArgumentParser) -> None:
    """For a benchmark, whose arguments then have a `unet` to build."""
    said = "A UNet of a thirtieth of SDXL's size, to try the benchmark out."
    parser.add_argument(
        "--narrow",
        action="store_const",
        dest="unet",
        const=NARROW_UNET,
        default=SDXL_UNET,
        help=said,
    )


def _random_like(shapes: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Weights that keep activations near unit size."""
    generator = torch.Generator().manual_seed(0)

    def fill(key: str, shape: torch.Size) -> Tensor:
        if len(shape) < 2:
            return torch.full(shape, float(key.endswith("weight")))
        bound = shape[1:].numel() ** -0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)

    return {key: fill(key, tensor.shape).to(dtype) for key, tensor in shapes.items()}


def empty_unet(config: Mapping[str, Any], **changes: Any) -> nn.Module:
    """ComfyUI's UNet for a diffusers config, with no memory behind it."""
    shape = import_from_pack("nodes.host.diffusers_folder").unet_config(config)
    return import_comfyui().model_base.UNetModel(**{**shape, **changes}, device="meta")


def random_unet_weights(unet: nn.Module) -> dict[str, Tensor]:
    return _random_like(unet.state_dict(prefix="model.diffusion_model."), torch.bfloat16)


def write_checkpoint(path: Path, config: Mapping[str, Any]) -> None:
    """A random UNet, random full-size text encoders in fp8, and SDXL's real VAE."""
    # A process of its own gives the memory back.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as builder:
        builder.submit(_write_checkpoint, path, config).result()


def _write_checkpoint(path: Path, config: Mapping[str, Any]) -> None:
    encoders = _as_stored(import_comfyui().sdxl_clip.SDXLClipModel(device="meta"))
    weights = random_unet_weights(empty_unet(config)) | _random_like(encoders, torch.float8_e4m3fn)
    save_file(weights | _real_vae(), path)


def _as_stored(encoders: nn.Module) -> dict[str, Tensor]:
    sdxl = import_comfyui().supported_models.SDXL({})
    stored = sdxl.process_clip_state_dict_for_saving(encoders.state_dict())
    return {key: tensor for key, tensor in stored.items() if tensor.is_floating_point()}


def _real_vae() -> dict[str, Tensor]:
    vae = load_file(hf_hub_download(SDXL_VAE, "sdxl_vae.safetensors"))
    return {f"first_stage_model.{key}": tensor for key, tensor in vae.items()}


def _random_vae() -> dict[str, Tensor]:
    config = import_from_pack("nodes.host.diffusers_folder").vae_config(SDXL_VAE_SHAPE)
    with torch.device("meta"):
        vae = import_comfyui().sd.AutoencoderKL(**config)
    return _random_like(vae.state_dict(prefix="first_stage_model."), torch.float16)


@torch.inference_mode()
def write_miniature(path: Path, offline: bool = False) -> None:
    """The miniature's UNet and text encoders in fp16, with SDXL's VAE: real, or `offline` random.

    ComfyUI's loaders know this shape on a server with the probes.
    """
    load = import_from_pack("nodes.host.loading").load_sdxl
    model, clip, _ = load(ROOT / MINIATURE, ModelSettings("fp16"))
    weights = model.model.diffusion_model.state_dict(prefix="model.diffusion_model.")
    weights |= _as_stored(clip.cond_stage_model) | (_random_vae() if offline else _real_vae())
    save_file(
        {key: t.to(torch.float16, copy=True).contiguous() for key, t in weights.items()}, path
    )
