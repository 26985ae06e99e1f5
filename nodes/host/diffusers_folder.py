"""ComfyUI's SDXL classes built from a diffusers folder's configs, at any width.

ComfyUI's own loader for such folders recognises only full-size models.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import comfy.diffusers_convert
import comfy.model_management as management
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import comfy.utils
import torch
from torch import Tensor

from ...sba_core.diffusers.folder import read_config, weight_files
from ...sba_core.errors import SBAError

_CLIP_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "projection_dim",
    "hidden_act",
)


def _weights(part: Path) -> dict[str, Tensor]:
    shards = (comfy.utils.load_torch_file(str(file)) for file in weight_files(part))
    return {key: tensor for shard in shards for key, tensor in shard.items()}


def _require(part: Path, needed: Iterable[str], given: Mapping[str, Tensor]) -> None:
    """Refuse a missing weight. ComfyUI only logs it, and computes with uninitialised memory."""
    if missing := [key for key in needed if key not in given]:
        raise SBAError(f"{part} lacks the weight {missing[0]}. Download the model again.")


def unet_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return ComfyUI's UNet settings for diffusers' `unet/config.json`."""
    widths, resnets = config["block_out_channels"], config["layers_per_block"]

    def by_level(key: str) -> list[int]:
        return config[key] if isinstance(config[key], list) else [config[key]] * len(widths)

    layers = by_level("transformer_layers_per_block")
    attends = ["CrossAttn" in kind for kind in config["down_block_types"]]
    depths = [depth if has else 0 for depth, has in zip(layers, attends, strict=True)]
    # diffusers' attention_head_dim is, despite its name, the number of heads.
    heads = zip(widths, by_level("attention_head_dim"), attends, strict=True)
    head_widths = {width // count for width, count, has in heads if has}
    usual = config["mid_block_type"] == "UNetMidBlock2DCrossAttn" and len(head_widths) == 1
    if not usual or any(not isinstance(n, int) for n in layers) or config.get("time_cond_proj_dim"):
        raise SBAError("This UNet departs from SDXL's layout. Load it as a single checkpoint file.")
    return {
        "image_size": 32,
        "in_channels": config["in_channels"],
        "out_channels": config["out_channels"],
        "model_channels": widths[0],
        "channel_mult": [width // widths[0] for width in widths],
        "num_res_blocks": [resnets] * len(widths),
        "transformer_depth": [depth for depth in depths for _ in range(resnets)],
        "transformer_depth_middle": layers[-1],
        "transformer_depth_output": [depth for depth in depths for _ in range(resnets + 1)],
        "num_head_channels": head_widths.pop(),
        "context_dim": config["cross_attention_dim"],
        "num_classes": "sequential",
        "adm_in_channels": config["projection_class_embeddings_input_dim"],
        "use_spatial_transformer": True,
        "use_linear_in_transformer": config["use_linear_projection"],
        "legacy": False,
    }


def load_model(folder: Path, dtype: torch.dtype) -> Any:
    shape = unet_config(read_config(folder / "unet" / "config.json"))
    config = comfy.supported_models.SDXL(shape)
    config.unet_config.update(shape)  # the constructor resets the heads' width to 64
    device, offload = management.get_torch_device(), management.unet_offload_device()
    config.set_inference_dtype(dtype, management.unet_manual_cast(dtype, device))
    config.latent_format.scale_factor = read_config(folder / "vae" / "config.json")[
        "scaling_factor"
    ]

    scheduler = read_config(folder / "scheduler" / "scheduler_config.json")
    if scheduler.get("beta_schedule") != "scaled_linear":
        raise SBAError(f"{folder.name} has a noise schedule that is not SDXL's.")
    config.sampling_settings.update(
        linear_start=scheduler["beta_start"],
        linear_end=scheduler["beta_end"],
        zsnr=scheduler.get("rescale_betas_zero_snr", False),
    )
    markers = ["v_pred"] if scheduler.get("prediction_type") == "v_prediction" else []
    model = config.get_model(dict.fromkeys(markers), device=offload)

    names = comfy.utils.unet_to_diffusers(shape)
    weights = {names.get(key, key): tensor for key, tensor in _weights(folder / "unet").items()}
    model.load_model_weights(dict(weights), "")
    _require(folder / "unet", model.diffusion_model.state_dict(), weights)
    return comfy.model_patcher.ModelPatcher(model, device, offload)


def load_clip(folder: Path, embedding_directory: list[str]) -> Any:
    weights, options = {}, {}
    for name, part in (("clip_l", folder / "text_encoder"), ("clip_g", folder / "text_encoder_2")):
        config = read_config(part / "config.json")
        options[f"{name}_model_config"] = {key: config[key] for key in _CLIP_SIZES}
        for key, tensor in _weights(part).items():
            # transformers 5 leaves the text_model prefix out.
            prefix = "" if key.startswith(("text_model.", "text_projection.")) else "text_model."
            weights[f"{name}.transformer.{prefix}{key}"] = tensor
    clip = comfy.sd.CLIP(
        comfy.supported_models.SDXL({}).clip_target(),
        embedding_directory,
        parameters=comfy.utils.calculate_parameters(weights),
        state_dict=weights,
        model_options=options,
    )
    needed = [k for k in clip.cond_stage_model.state_dict() if ".text_model." in k]
    _require(folder, [*needed, "clip_g.transformer.text_projection.weight"], weights)
    return clip


def vae_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return ComfyUI's VAE settings for diffusers' `vae/config.json`."""
    widths, latent = config["block_out_channels"], config["latent_channels"]
    ddconfig = {
        "double_z": True,
        "z_channels": latent,
        "resolution": 256,
        "in_channels": 3,
        "out_ch": 3,
        "ch": widths[0],
        "ch_mult": [width // widths[0] for width in widths],
        "num_res_blocks": config["layers_per_block"],
        "attn_resolutions": [],
    }
    return {"ddconfig": ddconfig, "embed_dim": latent}


def load_vae(folder: Path) -> Any:
    config = vae_config(read_config(folder / "vae" / "config.json"))
    weights = comfy.diffusers_convert.convert_vae_state_dict(_weights(folder / "vae"))
    vae = comfy.sd.VAE(weights, config={"params": config})
    _require(folder / "vae", vae.first_stage_model.state_dict(), weights)
    return vae
