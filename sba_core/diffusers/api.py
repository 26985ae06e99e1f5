"""The library's functions for a diffusers UNet. Two of them are the article's."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..adapter.stacked import UNetAdapter
from ..errors import SBAError
from ..memory.layers.patching import speed_up
from ..optim.factory import make_optimizer
from ..settings import AdapterSettings, SteerSettings, TrainSettings
from .handle import Handle
from .unet import uncompiled, view_of

_INJECTED = "sba_injected"  # an attribute of the UNet, hidden from its state dict


@dataclass
class _Injected:
    adapters: list[UNetAdapter] = field(default_factory=list)
    undo: ExitStack = field(default_factory=ExitStack)


def _injected(unet: nn.Module) -> _Injected:
    if not hasattr(unet, _INJECTED):
        raise SBAError("This UNet has no adapter. Call inject_sba_into_diffusers_unet first.")
    return getattr(unet, _INJECTED)


def inject_sba_into_diffusers_unet(
    unet: nn.Module,
    rank: int = AdapterSettings.rank,
    num_bases: int = AdapterSettings.num_bases,
    inject_into_ffn: bool = AdapterSettings.inject_into_ffn,
    inject_into_resnet: bool = AdapterSettings.inject_into_resnet,
    *,
    faster_layers: bool = True,
) -> UNetAdapter:
    """Freeze the UNet, attach a new adapter and return it.

    With `faster_layers`, the frozen layers also keep less for backward and run it faster.
    """
    settings = AdapterSettings(rank, num_bases, inject_into_ffn, inject_into_resnet)
    view = view_of(unet)
    adapter = UNetAdapter.create(view, settings)
    injected = vars(view.module).setdefault(_INJECTED, _Injected())
    if faster_layers and not injected.adapters:
        speed_up(injected.undo, view.module)
    for p in view.module.parameters():
        injected.undo.callback(p.requires_grad_, p.requires_grad)
        p.requires_grad_(False)
    injected.undo.enter_context(Handle(adapter, view, 1.0, SteerSettings())).uncentred = True
    injected.adapters.append(adapter)
    return adapter


def remove_sba_from_diffusers_unet(unet: nn.Module) -> None:
    """Undo every `inject_sba_into_diffusers_unet` on it. The adapters keep their weights."""
    _injected(unet).undo.close()
    delattr(uncompiled(unet), _INJECTED)


def configure_sba_optimizer(
    unet: nn.Module, lr: float = TrainSettings.lr, lr_gate: float = TrainSettings.lr_gate
) -> torch.optim.Optimizer:
    """Build Adalite with the adapter preset, over the adapters injected into this UNet."""
    adapters = _injected(unet).adapters
    factors = [p for adapter in adapters for p in adapter.factors]
    gates = [p for adapter in adapters for p in adapter.gates]
    return make_optimizer(factors, gates, TrainSettings(lr=lr, lr_gate=lr_gate))


def apply_adapter(
    unet: nn.Module,
    adapter: UNetAdapter,
    strength: float = 1.0,
    force_open: bool = False,
    **steering: Any,
) -> Handle:
    """Use the adapter in every call of the UNet, until the returned handle's `remove()`.

    `steering` is SBA Apply's: `down`, `middle`, `up`, `blocks`, `start`, `end` and `ramp`.
    """
    settings = SteerSettings(force_open=force_open, **steering)
    return Handle(adapter, view_of(unet), strength, settings)
