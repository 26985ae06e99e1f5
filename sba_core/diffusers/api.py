"""The article's API, on a diffusers UNet."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..adapter.attachment import Attachment
from ..adapter.call import AdapterCall
from ..adapter.lock import Lock
from ..adapter.stacked import UNetAdapter
from ..adapter.unet import CallInputs, UNetView
from ..errors import SBAError
from ..frozen.layers import speed_up
from ..optim.recipe import make_optimizer
from ..settings import AdapterSettings, TrainSettings

_INJECTED = "sba_injected"  # the UNet's list of injected adapters, hidden from its state dict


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
    return CallInputs(encoder_hidden_states, added.get("sba_t_emb"), added.get("sba_c_emb"), sample)


def view_of(unet: Any) -> UNetView:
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


class _Following(Attachment):
    """Keeps the adapter on its UNet's device, and centres its gates when it is first trained."""

    uncentred = False

    def _begin(self, z: Tensor, context: Tensor | None, dtype: torch.dtype) -> AdapterCall:
        adapter = self.adapter
        if adapter.gate_centre.device != z.device:
            with torch.inference_mode(False):
                adapter.to(z.device)
        if self.uncentred and torch.is_grad_enabled():
            adapter.centre_gates(z.float().mean(0))
            self.uncentred = False
        return super()._begin(z, context, dtype)


def inject_sba_into_diffusers_unet(
    unet: nn.Module,
    rank: int = AdapterSettings.rank,
    num_bases: int = AdapterSettings.num_bases,
    inject_into_ffn: bool = AdapterSettings.inject_into_ffn,
    inject_into_resnet: bool = AdapterSettings.inject_into_resnet,
) -> UNetAdapter:
    """Freeze the UNet, speed up its backward, attach a new adapter and return it."""
    settings = AdapterSettings(rank, num_bases, inject_into_ffn, inject_into_resnet)
    view = view_of(unet)
    adapter = UNetAdapter.create(view, settings)
    unet.requires_grad_(False)
    _Following(adapter, view).uncentred = True
    if _INJECTED not in vars(unet):
        speed_up(ExitStack(), unet)
    vars(unet).setdefault(_INJECTED, []).append(adapter)
    return adapter


def configure_sba_optimizer(
    unet: nn.Module, lr: float = TrainSettings.lr, lr_gate: float = TrainSettings.lr_gate
) -> torch.optim.Optimizer:
    """Adalite with the adapter preset, over the adapters injected into this UNet."""
    adapters = getattr(unet, _INJECTED, [])
    if not adapters:
        raise SBAError("This UNet has no adapter. Call inject_sba_into_diffusers_unet first.")
    return make_optimizer(adapters, TrainSettings(lr=lr, lr_gate=lr_gate))


def _with_guidance(lock: Lock, inputs: Any) -> Tensor:
    """A pipeline's batch is the negative prompts and then the positive, on the same latents.

    Each negative follows its positive, or guidance would multiply the adapter's effect.
    """
    opened = lock.opens(inputs.context)
    if len(opened) % 2:
        return opened
    (first, second), (negative, positive) = inputs.latents.flatten(1).chunk(2), opened.chunk(2)
    return torch.cat([negative | positive & (first == second).all(1), positive])


def apply_adapter(
    unet: nn.Module, adapter: UNetAdapter, strength: float = 1.0, force_open: bool = False
) -> Attachment:
    """Use the adapter in every call of the UNet, until the returned handle's `remove()`."""
    lock = None if force_open else adapter.lock
    opens = partial(_with_guidance, lock) if lock else None
    return _Following(adapter, view_of(unet), strength, opens)
