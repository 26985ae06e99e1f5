"""An adapter on a MODEL.

Clones of a MODEL share one UNet but own their wrappers. So the adapter is a wrapper that hooks
the UNet for the length of each call: no other branch of the graph ever sees it.
"""

import logging
from typing import Any

import comfy.model_patcher
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY

from ...sba_core.adapter.attachment import Attachment
from ...sba_core.adapter.stacked import UNetAdapter
from .unet import linear_paths, view_of_unet

_KEY = "sba"


class SBA(torch.nn.ModuleList):
    """Takes the attributes that ComfyUI sets on what it loads, and names it in the log."""


class AdapterWrapper:
    """Must have no `to` method: ComfyUI would call it with the model's dtype, even fp8."""

    def __init__(
        self, model: Any, adapter: UNetAdapter, strength: float, paths: dict[str, str]
    ) -> None:
        self.adapter, self.strength, self._paths = adapter, strength, paths
        self._patcher = comfy.model_patcher.CoreModelPatcher(
            SBA([adapter]), model.load_device, model.offload_device
        )

    def models(self) -> list[Any]:
        """ComfyUI loads and unloads these along with the model, and counts their memory."""
        return [self._patcher]

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        unet = executor.class_obj
        with Attachment(self.adapter, view_of_unet(unet, self._paths), self.strength) as attached:
            # The UNet's call is already under way, so its own two hooks would come too late.
            attached.before_unet(unet, args, kwargs)
            output = executor(*args, **kwargs)
            attached.after_unet(unet, args, output)
        return output


def _eagerly(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """A graph compiled for the bare UNet would be reused, and the adapter silently lost."""
    with torch.compiler.set_stance("force_eager"):
        return executor(*args, **kwargs)


def _say_if_compiled(model: Any) -> None:
    if model.get_wrappers(WrappersMP.APPLY_MODEL, COMPILE_KEY):
        logging.warning("A model with an SBA runs uncompiled: TorchCompileModel has no effect.")


def with_adapter(model: Any, adapter: UNetAdapter, strength: float = 1.0) -> Any:
    paths = linear_paths(model)
    adapter.check_fits(view_of_unet(model.model.diffusion_model, paths))
    adapted = model.clone()
    if strength != 0:
        wrapper = AdapterWrapper(model, adapter, strength, paths)
        adapted.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, _KEY, wrapper)
        adapted.set_model_patch(wrapper, _KEY)
        if not model.get_wrappers(WrappersMP.APPLY_MODEL, _KEY):
            adapted.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _KEY, _eagerly)
            adapted.add_callback_with_key(CallbacksMP.ON_PRE_RUN, _KEY, _say_if_compiled)
    return adapted


def adapters_on(model: Any) -> list[AdapterWrapper]:
    return list(model.get_wrappers(WrappersMP.DIFFUSION_MODEL, _KEY))


def without_adapter(model: Any, adapter: UNetAdapter) -> Any:
    bare = model.clone()
    for wrapper in adapters_on(model):
        if wrapper.adapter is adapter:
            bare.get_wrappers(WrappersMP.DIFFUSION_MODEL, _KEY).remove(wrapper)
            bare.model_options["transformer_options"]["patches"][_KEY].remove(wrapper)
    return bare
