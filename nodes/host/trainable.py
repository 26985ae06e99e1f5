"""Taking a MODEL out of ComfyUI's memory management for a run, and giving it back unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor, nn

from ...sba_core.errors import SBAError
from .loading import settle_dtypes


def check_differentiable(model: Any) -> None:
    plain = all(type(p) in (nn.Parameter, Tensor) for p in model.model.diffusion_model.parameters())
    if not plain or model.model.model_config.optimizations.get("fp8"):
        raise SBAError(
            "A quantised model (GGUF, scaled or fast fp8) cannot be trained. "
            "Load the 16-bit checkpoint with SBA Load SDXL."
        )


@torch.inference_mode()  # as in any node: the weights that it touches were made there
def alone(model: Any) -> tuple[Any, int]:
    """Unload every model. Return a clone that can be trained, and its device's free bytes."""
    management.unload_all_models()
    # Dynamic VRAM streams weights through buffers that it reuses before backward reads them.
    # Turning it off rereads the checkpoint, unless SBA Load SDXL loaded it.
    clone = model.clone(disable_dynamic=True)
    if clone.model is not model.model:
        settle_dtypes(clone)
    management.unload_all_models()  # a reread may have loaded it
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
        management.in_training = True
        yield
    finally:
        management.in_training = was_training
        with torch.inference_mode():
            model.unpatch_model(model.offload_device)
        management.soft_empty_cache()
