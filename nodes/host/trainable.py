"""Lending a MODEL's UNet to autograd, and giving it back unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor, nn

from ...sba_core.errors import SBAError


def check_differentiable(model: Any) -> None:
    plain = all(type(p) in (nn.Parameter, Tensor) for p in model.model.diffusion_model.parameters())
    if not plain or model.model.model_config.optimizations.get("fp8"):
        raise SBAError(
            "A quantised model (GGUF, scaled or fast fp8) cannot be trained. "
            "Load the 16-bit checkpoint with SBA Load SDXL."
        )


@contextmanager
def _outside_inference_mode(unet: nn.Module) -> Iterator[None]:
    """Backward refuses tensors made in inference mode, so stand in aliases of their memory."""
    owned = [(m, *named) for m in unet.modules() for named in m.named_parameters(recurse=False)]
    try:
        for module, name, p in owned:
            alias = torch.empty(0, dtype=p.dtype, device=p.device)
            alias.set_(p.untyped_storage(), p.storage_offset(), p.shape, p.stride())
            module.register_parameter(name, nn.Parameter(alias, requires_grad=False))
        yield
    finally:
        for module, name, p in owned:
            module.register_parameter(name, p)


@contextmanager
def trainable(model: Any) -> Iterator[Any]:
    """Yield a clone whose UNet is whole on its device, alone there, with its LoRAs applied."""
    with torch.inference_mode():  # as in any node: the weights that it patches were made there
        management.unload_all_models()
        # Dynamic VRAM streams weights through buffers that it reuses before backward reads them.
        # Turning it off rereads the checkpoint, unless SBA Load SDXL loaded it.
        clone = model.clone(disable_dynamic=True)
        management.load_models_gpu([clone], force_full_load=True)
    was_training, management.in_training = management.in_training, True
    try:
        with _outside_inference_mode(clone.model.diffusion_model):
            yield clone
    finally:
        management.in_training = was_training
        with torch.inference_mode():
            if clone.model is not model.model:
                management.unload_all_models()
        management.soft_empty_cache()
