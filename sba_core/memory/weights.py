"""Loading a UNet's frozen weights onto its device, perhaps in 8 bits. None is written to."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..adapter.unet import UNetView
from .layers.convolution import CastConvolution, Int8Convolution, is_3x3
from .layers.function import Frozen
from .layers.linear import CastLinear, Int8Linear, linear
from .layers.patching import is_unpatched, replace_forward


def quantisable(unet: UNetView, integers: bool) -> set[nn.Module]:
    """Return the transformers' linear layers, and with `integers` the inner 3x3 convolutions."""
    named = unet.linears.items()
    layers: list[Any] = [
        m for name, m in named if ".attentions." in name and isinstance(m, nn.Linear)
    ]
    if integers:
        convolutions: Any = filter(is_3x3, unet.module.modules())
        layers += [m for m in convolutions if m.in_channels % 8 == m.out_channels % 8 == 0]
    return set(filter(is_unpatched, layers))


def _alias(p: Tensor, device: torch.device) -> Tensor:
    """Return `p` on `device`, always as a new tensor: backward refuses inference-mode ones."""
    alias = torch.empty(0, dtype=p.dtype, device=p.device)
    return alias.set_(p.untyped_storage(), p.storage_offset(), p.shape, p.stride()).to(device)


def load_frozen_weights(
    undo: ExitStack,
    unet: UNetView,
    device: torch.device,
    dtype: torch.dtype,
    eight_bit: bool = False,
    integers: bool = False,
) -> None:
    """Until `undo` closes, the UNet runs on `device` in `dtype`, and can be differentiated.

    Weights that are there already are not copied. Those that become 8-bit pass through the
    device one at a time. Those in another format than `dtype` are cast for each use.
    """
    small = quantisable(unet, integers) if eight_bit else set()

    for module in unet.module.modules():
        own = dict(module.named_parameters(recurse=False))
        frozen = {name: _alias(p, device) for name, p in own.items()}
        is_linear = isinstance(module, nn.Linear) and is_unpatched(module)
        if is_linear and (module in small or frozen["weight"].dtype != dtype):
            weight, bias = frozen["weight"], frozen["bias"].to(dtype) if "bias" in frozen else None
            layer = (
                Int8Linear(weight, bias, dtype, integers)
                if module in small
                else CastLinear(weight, bias)
            )
            replace_forward(undo, module, partial(linear, layer))
        elif module in small:
            convolution = Int8Convolution(frozen["weight"].to(dtype), frozen["bias"].to(dtype))
            replace_forward(undo, module, partial(Frozen.apply, convolution))
        else:
            if isinstance(module, nn.GroupNorm | nn.LayerNorm):
                frozen = {name: tensor.to(dtype) for name, tensor in frozen.items()}
            is_conv = isinstance(module, nn.Conv2d) and is_unpatched(module)
            if is_conv and frozen["weight"].dtype != dtype:
                replace_forward(undo, module, partial(Frozen.apply, CastConvolution(module)))
            for name, p in own.items():
                undo.callback(module.register_parameter, name, p)
                module.register_parameter(name, nn.Parameter(frozen[name], requires_grad=False))
