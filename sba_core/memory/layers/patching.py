"""Putting the faster layers into either host's UNet, and taking them out again."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from .convolution import convolution
from .geglu import geglu


def replace_forward(undo: ExitStack, module: nn.Module, forward: Callable[..., Any]) -> None:
    """Replace `forward` until `undo` closes. The module keeps its class, keys and hooks."""
    earlier = vars(module).get("forward")

    def restore() -> None:
        if module.forward is forward:  # or something has wrapped it since, as offloading does
            del module.forward
            if earlier:
                module.forward = earlier

    undo.callback(restore)
    module.forward = forward


def is_unpatched(module: nn.Module) -> bool:
    """Whether its weights alone say what it computes. A bypass LoRA's layers do more."""
    patches = (getattr(module, f"{part}_function", None) for part in ("weight", "bias"))
    return "forward" not in vars(module) and not any(patches)


def speed_up(undo: ExitStack, unet: nn.Module, compiled: bool = False) -> None:
    """Until `undo` closes, the UNet computes the same, keeps less for backward and is faster."""
    from .attention import tiled_on_cpu  # registering its operators would slow ComfyUI's start

    for module in unet.modules():
        kind = type(module).__name__
        if kind in ("Attention", "CrossAttention"):
            replace_forward(undo, module, partial(tiled_on_cpu, module.forward))
        elif kind == "GEGLU" and is_unpatched(module):
            replace_forward(undo, module, partial(geglu, module, compiled))
        elif kind == "Conv2d" and is_unpatched(module):
            replace_forward(undo, module, partial(convolution, module))
