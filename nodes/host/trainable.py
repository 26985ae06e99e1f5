"""Taking a MODEL out of ComfyUI's memory management for a run, and giving it back unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_base
import comfy.model_management as management
import comfy.model_patcher
import torch
from torch import Tensor, nn

from ...sba_core.errors import SBAError
from .bypass import make_differentiable, rebind
from .loading import settle_dtypes


def is_quantised(model: Any) -> bool:
    plain = all(type(p) in (nn.Parameter, Tensor) for p in model.model.diffusion_model.parameters())
    return not plain or bool(model.model.model_config.optimizations.get("fp8"))


def check_differentiable(model: Any) -> None:
    if is_quantised(model):
        raise SBAError(
            "A quantised model (GGUF, scaled or fast fp8) cannot be trained. "
            "Load the 16-bit checkpoint with SBA Load SDXL."
        )


def _without_dynamic_vram(model: Any) -> Any:
    """Return a clone with the same patches, on a copy of the unloaded UNet.

    Dynamic VRAM streams weights through buffers that it reuses before backward reads them. ComfyUI
    would read the file again, which only some loaders allow, and which may have changed since.
    """
    base, home = model.model, model.offload_device
    twin = comfy.model_base.SDXL(base.model_config, base.model_type, device=home)
    twin.diffusion_model.load_state_dict(base.diffusion_model.state_dict())
    plain = comfy.model_patcher.ModelPatcher(twin, model.load_device, home)
    clone = model.clone(disable_dynamic=True, model_override=plain.get_clone_model_override())
    settle_dtypes(clone)
    return clone


@torch.inference_mode()  # as in any node: the weights that it touches were made there
def unload_other_models(model: Any) -> tuple[Any, int]:
    """Unload every model. Return a clone that can be trained, and its device's free bytes."""
    management.unload_all_models()
    clone = _without_dynamic_vram(model) if model.is_dynamic() else model.clone()
    rebind(clone)
    management.soft_empty_cache()
    free = management.get_free_memory(clone.load_device) - management.extra_reserved_memory()
    return clone, int(free)


@contextmanager
def patched(model: Any, device: torch.device) -> Iterator[None]:
    """Within the `with`, the model's weights are on `device`, with its LoRAs applied."""
    was_training = management.in_training
    try:
        with torch.inference_mode():
            model.patch_model(device)
        make_differentiable(model)
        management.in_training = True
        yield
    finally:
        management.in_training = was_training
        with torch.inference_mode():
            model.unpatch_model(model.offload_device)
        management.soft_empty_cache()
