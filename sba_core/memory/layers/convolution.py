"""Frozen convolutions. Autograd would keep each one's input, which only its weight needs.

Shapes: b samples, c channels in, o channels out, h by w pixels.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

from . import int8
from .function import Frozen


def is_3x3(conv: nn.Module) -> bool:
    """Whether it is the usual convolution, which keeps the picture's size."""
    names = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
    usual = [(3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"]
    return [getattr(conv, name, None) for name in names] == usual


@dataclass(frozen=True)
class CastConvolution:
    """The layer's own convolution, with its weights cast to the input's format for each use."""

    conv: Any

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.conv.weight.to(x.dtype), self.conv.bias.to(x.dtype)
        return self.conv._conv_forward(x, weight, bias)

    def backward(self, g: Tensor, shape: torch.Size) -> Tensor:
        conv, weight = self.conv, self.conv.weight.to(g.dtype)
        return conv2d_input(
            shape, weight, g, conv.stride, conv.padding, dilation=conv.dilation, groups=conv.groups
        )


@dataclass(frozen=True)
class _ByMatmul:
    """A 3x3 as a matmul, for few pixels on a CPU, where torch's mostly reorders the weight."""

    conv: Any

    def forward(self, x: Tensor) -> Tensor:
        b, c, h, w = x.shape
        shifted = F.pad(x, (1, 1, 1, 1)).unfold(2, h, 1).unfold(3, w, 1)  # [b, c, 3, 3, h, w]
        patches = shifted.movedim(0, 3).reshape(9 * c, -1)
        y = torch.addmm(self.conv.bias[:, None], self.conv.weight.flatten(1), patches)
        return y.view(-1, b, h, w).transpose(0, 1).contiguous()

    def backward(self, g: Tensor, shape: torch.Size) -> Tensor:
        b, c, h, w = shape
        patches = self.conv.weight.flatten(1).T @ g.transpose(0, 1).flatten(1)
        padded = F.pad(patches.view(c, 3, 3, b, h, w), (1, 1, 1, 1))
        by_c, by_i, by_j, by_b, by_y, _ = padded.stride()
        # Tap (i, j) of pixel (y, x) was read by the output at (y + 1 - i, x + 1 - j).
        strides = by_i - by_y, by_j - 1, by_b, by_c, by_y, 1
        return padded.as_strided((3, 3, *shape), strides, 2 * by_y + 2).sum((0, 1))


def _on_patches(patches: Tensor, y: Tensor, weight: Tensor, scale: Tensor, bias: Tensor) -> None:
    y.copy_(int8.matmul(patches, weight.T, axes=2) * scale.T + bias)


def _convolved(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Convolve in int8, with the padded pictures as one row of pixels. Margins are dropped."""
    b, c, h, w = x.shape
    tall, wide = h + 2, w + 2
    count = max(b * tall * wide - 2 * wide, int8.FEWEST_ROWS)
    pixels = x.new_zeros(count + 2 * wide + 2, c)
    y = x.new_empty(len(pixels), len(weight))

    def pictures(row: Tensor) -> Tensor:
        return row[: b * tall * wide].view(b, tall, wide, -1).movedim(3, 1)

    pictures(pixels)[:, :, 1:-1, 1:-1] = x
    patches = pixels.as_strided((count, 3, 3 * c), (c, wide * c, 1))
    int8.in_parts(_on_patches, patches, y[:count], weight, scale, bias)
    return pictures(y)[:, :, :h, :w].contiguous(memory_format=torch.channels_last)


class Int8Convolution:
    """A 3x3 convolution as an integer matmul over patches.

    Backward is a convolution too, with the weight turned round. That takes a second int8 copy,
    so this is faster than 16 bits but no smaller.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        turned = weight.flip(2, 3).transpose(0, 1)
        forward, backward = (int8.quantised(w.movedim(1, 3), axes=3) for w in (weight, turned))
        self._forward, self._backward = (*forward, bias), (*backward, bias.new_zeros(len(turned)))

    def forward(self, x: Tensor) -> Tensor:
        return _convolved(x, *self._forward)

    def backward(self, g: Tensor, _: torch.Size) -> Tensor:
        return _convolved(g, *self._backward)


def convolution(conv: Any, x: Tensor) -> Tensor:
    """Convolve as a frozen map if the gradient only passes through, else by the layer's own."""
    passing = x.requires_grad and conv.bias is not None and not conv.weight.requires_grad
    if not passing or conv.padding_mode != "zeros" or torch.is_autocast_enabled(x.device.type):
        return type(conv).forward(conv, x)
    few = x.is_cpu and x[:, 0].numel() < conv.out_channels
    by_matmul = few and is_3x3(conv) and conv.weight.dtype == x.dtype
    return Frozen.apply((_ByMatmul if by_matmul else CastConvolution)(conv), x)
