"""Lending a UNet's weights to training, on its device and perhaps in 8 bits. None is written to."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..adapter.unet import UNetView
from .convolution import CastConvolution, Int8Convolution, is_3x3
from .function import Frozen
from .layers import is_unpatched, replace_forward
from .linear import CastLinear, Int8Linear, linear


def quantisable(unet: UNetView, integers: bool) -> set[nn.Module]:
    """The transformers' linear layers, and for integer matmuls the inner 3x3 convolutions."""
    named = unet.linears.items()
    layers: list[Any] = [
        m for name, m in named if ".attentions." in name and isinstance(m, nn.Linear)
    ]
    if integers:
        convolutions: Any = filter(is_3x3, unet.module.modules())
        layers += [m for m in convolutions if m.in_channels % 8 == m.out_channels % 8 == 0]
    return set(filter(is_unpatched, layers))


def _lent(p: Tensor, device: torch.device) -> Tensor:
    """Backward refuses tensors made in inference mode, so this is a new tensor in any case."""
    alias = torch.empty(0, dtype=p.dtype, device=p.device)
    return alias.set_(p.untyped_storage(), p.storage_offset(), p.shape, p.stride()).to(device)


def lend(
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
        lent = {name: _lent(p, device) for name, p in own.items()}
        is_linear = isinstance(module, nn.Linear) and is_unpatched(module)
        if is_linear and (module in small or lent["weight"].dtype != dtype):
            weight, bias = lent["weight"], lent["bias"].to(dtype) if "bias" in lent else None
            layer = (
                Int8Linear(weight, bias, dtype, integers)
                if module in small
                else CastLinear(weight, bias)
            )
            replace_forward(undo, module, partial(linear, layer))
        elif module in small:
            convolution = Int8Convolution(lent["weight"].to(dtype), lent["bias"].to(dtype))
            replace_forward(undo, module, partial(Frozen.apply, convolution))
        else:
            if isinstance(module, nn.GroupNorm | nn.LayerNorm):
                lent = {name: tensor.to(dtype) for name, tensor in lent.items()}
            is_conv = isinstance(module, nn.Conv2d) and is_unpatched(module)
            if is_conv and lent["weight"].dtype != dtype:
                replace_forward(undo, module, partial(Frozen.apply, CastConvolution(module)))
            for name, p in own.items():
                undo.callback(module.register_parameter, name, p)
                module.register_parameter(name, nn.Parameter(lent[name], requires_grad=False))
