"""Loading SDXL with dynamic VRAM off, so that training needs no second copy."""

from pathlib import Path
from typing import Any

import comfy.model_management as management
import comfy.sd
import folder_paths
import torch

from ...sba_core.diffusers.layout import check_sdxl_folder
from ...sba_core.settings import DTYPES, ModelSettings
from . import diffusers_folder
from .unet import check_sdxl

_NAME = "sba_model_name"


def _dtype_for(settings: ModelSettings) -> Any:
    if settings.dtype != "auto":
        return getattr(torch, DTYPES[settings.dtype])
    preferred = [torch.bfloat16, torch.float16, torch.float32]  # bf16 needs no loss scaling
    return management.unet_dtype(management.get_torch_device(), supported_dtypes=preferred)


def settle_dtypes(model: Any) -> None:
    """Where dynamic VRAM is on, as with NVIDIA cards, linear layers keep the file's number format.

    Only the dynamic patcher would cast them, so any other would compute on a mixture.
    """
    for layer in model.model.diffusion_model.modules():
        if hasattr(layer, "comfy_need_lazy_init_bias"):
            layer.to(model.model.get_dtype())
    model.size = 0  # to be counted again


def load_sdxl(path: Path, settings: ModelSettings) -> tuple[Any, Any, Any]:
    """MODEL, CLIP and VAE from a checkpoint file or a diffusers folder."""
    dtype, embeddings = _dtype_for(settings), folder_paths.get_folder_paths("embeddings")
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
    if settings.dtype != "auto" and model.load_device.type == "cpu":
        model.model.manual_cast_dtype = None  # or ComfyUI would compute in fp32 all the same
    return model, clip, vae


def name_of(model: Any) -> str:
    """The file or folder that a MODEL came from, without its path. Empty when unknown."""
    _, arguments, *_ = model.cached_patcher_init or (None, ())
    file = arguments[0] if arguments and isinstance(arguments[0], str) else ""
    return model.get_attachment(_NAME) or Path(file).name
