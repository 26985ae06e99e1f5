"""The 8-bit layers, compiled to multiply integers, against torch's own."""

import pytest
import torch
from support import CPU, errors, with_gradients
from torch import nn

from sba_core.memory.layers import convolution, int8
from sba_core.memory.layers.function import Frozen
from sba_core.memory.layers.linear import Int8Linear, linear
from sba_core.memory.layers.regions import can_compile, few_kernels


@pytest.fixture
def integers():
    if not (int8.has_fast_integers(CPU) and can_compile(CPU)):
        pytest.skip("needs a C++ compiler and a CPU with VNNI")
    with few_kernels():
        yield


@pytest.mark.parametrize("shape", [(1, 2, 2), (2, 9, 14)])
def test_an_int8_convolution_is_within_its_rounding(integers, monkeypatch, shape):
    monkeypatch.setattr(int8, "_PART_BYTES", 8000)
    conv, x = nn.Conv2d(16, 24, 3, padding=1), torch.randn(shape[0], 16, *shape[1:])
    layer = convolution.Int8Convolution(conv.weight.detach(), conv.bias.detach())
    found = with_gradients(lambda x: Frozen.apply(layer, x), x)
    assert max(errors(found, with_gradients(conv, x))) < 0.015


@pytest.mark.parametrize("on_integers", [False, True])
def test_an_int8_linear_is_as_good_for_small_tokens_and_zero_weights(request, on_integers):
    if on_integers:
        request.getfixturevalue("integers")
    plain = nn.Linear(64, 48, bias=False).requires_grad_(False)
    plain.weight[3] = 0
    x = torch.randn(2, 20, 64) * torch.logspace(-8, 3, 20)[:, None]
    layer = Int8Linear(plain.weight, None, torch.float32, on_integers)
    found, expected = with_gradients(lambda x: linear(layer, x), x), with_gradients(plain, x)
    for a, b in zip(found, expected, strict=True):
        assert ((a - b).norm(dim=-1) < 0.02 * b.norm(dim=-1)).all()
    assert not linear(layer, torch.zeros(20, 64)).any()
