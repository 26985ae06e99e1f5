"""A diffusers UNet as the adapter sees it."""

from typing import Any

from torch import Tensor

from ..adapter.unet import CallInputs, UNetView
from ..errors import SBAError


def _read_call(
    sample: Tensor,
    timestep: Any,
    encoder_hidden_states: Tensor,
    class_labels: Any = None,
    timestep_cond: Any = None,
    attention_mask: Any = None,
    cross_attention_kwargs: Any = None,
    added_cond_kwargs: dict[str, Tensor] | None = None,
    *_: Any,
    **__: Any,
) -> CallInputs:
    added = added_cond_kwargs or {}
    t_emb, c_emb = added.get("sba_t_emb"), added.get("sba_c_emb")
    return CallInputs(encoder_hidden_states, t_emb, c_emb, timestep=timestep)


def uncompiled(unet: Any) -> Any:
    """Return the module inside what `torch.compile` returns."""
    return getattr(unet, "_orig_mod", unet)


def view_of(unet: Any) -> UNetView:
    unet = uncompiled(unet)
    config = getattr(unet, "config", None)
    if getattr(config, "addition_embed_type", None) != "text_time":
        raise SBAError(
            f"This {type(unet).__name__} is not an SDXL UNet: it takes no pooled text and image "
            "size. An SBA needs SDXL or a model built on it."
        )
    added, size = unet.add_embedding.linear_1.in_features, unet.config.addition_time_embed_dim
    if added - 5 * size == unet.config.cross_attention_dim:  # five sizes and one text encoder
        raise SBAError("This is the SDXL refiner. An SBA needs the SDXL base model.")
    modules = dict(unet.named_modules())
    kinds = ("BasicTransformerBlock", "ResnetBlock2D")
    return UNetView(
        module=unet,
        linears={name: m for name, m in modules.items() if hasattr(m, "in_features")},
        blocks=[m for m in modules.values() if type(m).__name__ in kinds],
        time_mlp=unet.time_embedding,
        text_mlp=unet.add_embedding,
        t_dim=unet.time_embedding.linear_2.out_features,
        c_dim=added - 6 * size,
        read_call=_read_call,
    )
