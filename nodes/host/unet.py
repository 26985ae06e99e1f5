"""ComfyUI's UNet under diffusers' layer names, which the adapter file uses."""

from collections.abc import Mapping
from typing import Any

import comfy.model_base
import comfy.utils
from comfy.ldm.modules.attention import BasicTransformerBlock
from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock
from torch import Tensor

from ...sba_core.adapter.unet import CallInputs, UNetView
from ...sba_core.errors import SBAError

_SIZE_CONDITIONING = 6 * 256


def check_sdxl(model: Any) -> None:
    base = model.model
    if not isinstance(base, comfy.model_base.SDXL):
        kind = type(getattr(base, "model_config", base)).__name__
        raise SBAError(
            f"This model is not SDXL: ComfyUI loaded it as {kind}. An SBA needs the SDXL base "
            "model or one built on it, such as Pony or Illustrious."
        )


def linear_paths(model: Any) -> dict[str, str]:
    """Map each linear layer's diffusers name to its path in the MODEL's UNet."""
    check_sdxl(model)
    base = model.model
    linears = {p for p, m in base.diffusion_model.named_modules() if hasattr(m, "in_features")}
    keys = comfy.utils.unet_to_diffusers(base.model_config.unet_config)
    pairs = (
        (name.removesuffix(".weight"), key.removesuffix(".weight")) for name, key in keys.items()
    )
    return {name: path for name, path in pairs if path in linears}


def _read_call(
    x: Tensor, timesteps: Any = None, context: Any = None, *_: Any, **__: Any
) -> CallInputs:
    return CallInputs(context)


def view_of_unet(unet: Any, paths: Mapping[str, str]) -> UNetView:
    modules = dict(unet.named_modules())
    return UNetView(
        module=unet,
        linears={name: modules[path] for name, path in paths.items()},
        blocks=[m for m in modules.values() if isinstance(m, BasicTransformerBlock | ResBlock)],
        time_mlp=unet.time_embed,
        text_mlp=unet.label_emb,
        t_dim=unet.time_embed[-1].out_features,
        c_dim=unet.label_emb[0][0].in_features - _SIZE_CONDITIONING,
        read_call=_read_call,
    )


def view_of_model(model: Any) -> UNetView:
    paths = linear_paths(model)
    return view_of_unet(model.model.diffusion_model, paths)
