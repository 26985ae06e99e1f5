"""An SDXL pipeline from a diffusers folder, or from a single file with no network."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..errors import SBAError
from ..model.noise import NoiseSchedule
from .folder import SDXL, weights_variant

_UNET = "model.diffusion_model."
_HEAD_WIDTH = 64
_SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
_PARTS = {
    "first_stage_model.": "VAE",
    "conditioner.embedders.0.": "first text encoder",
    "conditioner.embedders.1.": "second text encoder",
}


def load_pipeline(path: Path, dtype: torch.dtype) -> Any:
    """Load a pipeline with the UNet in `dtype`, and the rest in fp32."""
    try:
        pipeline = _from_folder(path, dtype) if path.is_dir() else _from_file(path, dtype)
    except SBAError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:150]
        raise SBAError(
            f"{path.name} is cut off, or departs from SDXL's layout. Download it again. ({cause})"
        ) from error
    for part, module in pipeline.components.items():
        for name, p in module.named_parameters() if isinstance(module, torch.nn.Module) else ():
            if p.is_meta:
                raise SBAError(f"{path.name} lacks the weight {part}.{name}. Download it again.")
    return pipeline


def _from_folder(folder: Path, dtype: torch.dtype) -> Any:
    from diffusers import StableDiffusionXLPipeline

    return StableDiffusionXLPipeline.from_pretrained(
        folder,
        dtype={"unet": dtype, "default": torch.float32},
        variant=weights_variant(folder),
        use_safetensors=True,
    )


def _unet_shape(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Read what distilled models, such as KOALA, change: widths, and numbers of blocks."""
    down = f"{_UNET}input_blocks."
    numbers = [m[1] for key in weights if (m := re.fullmatch(rf"{down}(\d+)\.0\.op\.bias", key))]
    level = min(map(int, numbers))  # blocks in each, with its downsampler
    firsts = [f"{down}{1 + level * index}" for index in range(3)]
    widths = [len(weights[f"{first}.0.out_layers.3.bias"]) for first in firsts]
    depths = [
        sum(key.startswith(f"{first}.1.") and key.endswith(".norm1.bias") for key in weights)
        for first in firsts
    ]
    return {
        "layers_per_block": level - 1,
        "block_out_channels": widths,
        "attention_head_dim": [width // _HEAD_WIDTH for width in widths],  # the number of heads
        "transformer_layers_per_block": [depth or 1 for depth in depths],
    }


def _check_sdxl_file(name: str, weights: Mapping[str, Tensor]) -> None:
    added = weights.get(f"{_UNET}label_emb.0.0.weight", torch.empty(0)).shape[-1:]
    if added != (2816,):
        kind = "the SDXL refiner" if added == (2560,) else "not an SDXL checkpoint"
        raise SBAError(f"{name} is {kind}. Use the SDXL base model, or one built on it.")
    for prefix, part in _PARTS.items():
        if not any(key.startswith(prefix) for key in weights):
            raise SBAError(f"{name} holds no {part}. Use a checkpoint with all its parts.")
    is_edm = "edm_mean" in weights or "edm_vpred.sigma_max" in weights
    channels = weights[f"{_UNET}input_blocks.0.0.weight"].shape[1]
    NoiseSchedule.checked("edm" if is_edm else "epsilon", torch.empty(0), channels)


def _from_file(path: Path, dtype: torch.dtype) -> Any:
    _check_sdxl_file(path.name, weights := load_file(path))
    from diffusers import DDPMScheduler, StableDiffusionXLPipeline, UNet2DConditionModel
    from transformers import CLIPTokenizer

    local: dict[str, Any] = {"config": str(SDXL), "local_files_only": True}
    v = "v_pred" in weights  # these two marks are ComfyUI's
    scheduler = DDPMScheduler(
        **_SCHEDULE,  # type: ignore[arg-type]
        prediction_type="v_prediction" if v else "epsilon",
        rescale_betas_zero_snr=v and "ztsnr" in weights,
    )
    unet = UNet2DConditionModel.from_single_file(
        weights, subfolder="unet", dtype=dtype, **local, **_unet_shape(weights)
    )
    if len(unet.state_dict()) != sum(key.startswith(_UNET) for key in weights):
        raise SBAError(f"{path.name} departs from SDXL's layout. Use its diffusers folder.")
    second = CLIPTokenizer.from_pretrained(SDXL / "tokenizer", pad_token="!")
    return StableDiffusionXLPipeline.from_single_file(
        str(path), unet=unet, scheduler=scheduler, tokenizer_2=second, dtype=torch.float32, **local
    )
