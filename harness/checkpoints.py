"""Checkpoint files with seeded random weights, for when only a model's shape matters."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from .inprocess import import_comfyui, import_from_pack

SDXL_VAE = "stabilityai/sdxl-vae"
SDXL_UNET: dict[str, Any] = {
    "in_channels": 4,
    "out_channels": 4,
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "mid_block_type": "UNetMidBlock2DCrossAttn",
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "layers_per_block": 2,
    "transformer_layers_per_block": [1, 2, 10],
    "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
# The smallest shape that ComfyUI's stock loader takes for SDXL.
NARROW_UNET = {
    **SDXL_UNET,
    "block_out_channels": [320, 320, 320],
    "layers_per_block": 1,
    "transformer_layers_per_block": [1, 2, 5],
    "attention_head_dim": 5,
}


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
    comfy = import_comfyui()
    encoders = comfy.sdxl_clip.SDXLClipModel(device="meta").state_dict()
    stored = comfy.supported_models.SDXL({}).process_clip_state_dict_for_saving(encoders)
    vae = load_file(hf_hub_download(SDXL_VAE, "sdxl_vae.safetensors"))
    weights = {
        **random_unet_weights(empty_unet(config)),
        **_random_like(
            {k: t for k, t in stored.items() if t.is_floating_point()}, torch.float8_e4m3fn
        ),
        **{f"first_stage_model.{key}": tensor for key, tensor in vae.items()},
    }
    save_file(weights, path)
