"""Loading SDXL with dynamic VRAM off, so that training needs no second copy."""

from pathlib import Path
from typing import Any

import comfy.model_management as management
import comfy.sd
import folder_paths
import torch

from ...sba_core.diffusers.folder import check_sdxl_folder
from ...sba_core.settings import DTYPES, ModelSettings
from . import diffusers_folder
from .unet import check_sdxl

_NAME = "sba_model_name"
_SDXL_PARAMETERS = 2_567_463_684  # of its UNet


def _weight_dtype(settings: ModelSettings) -> Any:
    """Pick the dtype. `auto` is bf16, which needs no loss scaling, or else Load Checkpoint's."""
    if settings.dtype != "auto":
        return getattr(torch, DTYPES[settings.dtype])
    device = management.get_torch_device()
    # With both on offer, --fast would take fp16. ComfyUI's flags that name a format still hold.
    half = torch.bfloat16 if management.should_use_bf16(device) else torch.float16
    return management.unet_dtype(device, _SDXL_PARAMETERS, supported_dtypes=[half, torch.float32])


def _keep_chosen_range(model: Any, dtype: torch.dtype) -> None:
    """Keep the chosen dtype's range where the device lacks it and ComfyUI would use another."""
    if model.load_device.type == "cpu":
        model.model.manual_cast_dtype = None  # torch has them all there
    elif dtype == torch.bfloat16 and model.model.manual_cast_dtype:
        model.model.manual_cast_dtype = torch.float32  # not fp16, which would overflow after all


def settle_dtypes(model: Any) -> None:
    """Cast the linear layers that kept the file's dtype under dynamic VRAM (NVIDIA cards).

    Only the dynamic patcher would cast them, so any other would compute on a mixture.
    """
    for layer in model.model.diffusion_model.modules():
        if hasattr(layer, "comfy_need_lazy_init_bias"):
            layer.to(model.model.get_dtype())
    model.size = 0  # to be counted again


def load_sdxl(path: Path, settings: ModelSettings) -> tuple[Any, Any, Any]:
    """Load MODEL, CLIP and VAE from a checkpoint file or a diffusers folder."""
    dtype, embeddings = _weight_dtype(settings), folder_paths.get_folder_paths("embeddings")
    if path.is_dir():
        check_sdxl_folder(path)
        model = diffusers_folder.load_model(path, dtype)
        model.set_attachments(_NAME, path.name)
        clip, vae = diffusers_folder.load_clip(path, embeddings), diffusers_folder.load_vae(path)
    else:
        model, clip, vae, _ = comfy.sd.load_checkpoint_guess_config(
            str(path),
            embedding_directory=embeddings,
            model_options={"dtype": dtype},
            disable_dynamic=True,
        )
        check_sdxl(model)
    settle_dtypes(model)
    if settings.dtype != "auto":
        _keep_chosen_range(model, dtype)
    return model, clip, vae


def name_of(model: Any) -> str:
    """Return the name of the file or folder that a MODEL came from, or "" if unknown."""
    _, arguments, *_ = model.cached_patcher_init or (None, ())
    file = arguments[0] if arguments and isinstance(arguments[0], str) else ""
    return model.get_attachment(_NAME) or Path(file).name
