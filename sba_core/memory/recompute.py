"""Gradient checkpointing by degrees, for either host's blocks."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..adapter.unet import UNetView
from .layers.patching import replace_forward

_RECOMPUTE = "sba_recompute"  # on a norm's output: how to make it again


@dataclass(frozen=True)
class Recompute:
    """What runs again in backward instead of being kept. Numbers are places in `unet.blocks`."""

    norms: bool = False
    feed_forwards: frozenset[int] = frozenset()
    blocks: frozenset[int] = frozenset()


def _normalise(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    y = forward(x)
    if x.requires_grad:  # so the norm keeps `x` in any case
        setattr(y, _RECOMPUTE, partial(forward, x.detach()))
    return y


def _pack(kept: Tensor) -> Callable[[], Tensor]:
    compute = getattr(kept if kept._base is None else kept._base, _RECOMPUTE, None)
    if compute is None or kept._version:
        return kept.detach().detach
    shape, strides, offset = kept.shape, kept.stride(), kept.storage_offset()
    return lambda: compute().as_strided(shape, strides, offset)


def _without_keeping_norms(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(_pack, lambda unpack: unpack()):
        return forward(*args, **kwargs)


def recompute(undo: ExitStack, unet: UNetView, what: Recompute) -> None:
    """Until `undo` closes, the UNet keeps less for backward. Its gradients are the same."""
    if what.norms:
        replace_forward(undo, unet.module, partial(_without_keeping_norms, unet.module.forward))
        whole = {module for index in what.blocks for module in unet.blocks[index].modules()}
        for norm in unet.module.modules():
            if isinstance(norm, nn.LayerNorm | nn.GroupNorm) and norm not in whole:
                replace_forward(undo, norm, partial(_normalise, norm.forward))
    modules = [unet.blocks[index] for index in what.blocks]
    modules += [unet.blocks[index].get_submodule("ff") for index in what.feed_forwards]
    for module in modules:
        # Reentrant mode gives no gradient to a block whose own inputs need none.
        again = partial(checkpoint, module.forward, use_reentrant=False, preserve_rng_state=False)
        replace_forward(undo, module, again)
