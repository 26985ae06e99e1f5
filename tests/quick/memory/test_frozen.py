"""Every faster or smaller layer against torch's own."""

import copy
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from support import CPU, errors, random_adapter, unet_inputs, with_gradients
from torch import nn
from torch.testing import assert_close

from benchmarks.meters import Allocations
from harness.inprocess import import_from_pack
from sba_core import apply_adapter, inject_sba_into_diffusers_unet
from sba_core.diffusers.unet import view_of
from sba_core.memory.layers import attention, convolution
from sba_core.memory.weights import load_frozen_weights


@pytest.mark.parametrize("tile", [1, 7 * 11, 2 * 19 * 11, 2**21])
@pytest.mark.parametrize("few_keys", [0, 256])
def test_tiled_attention_is_exact_however_it_is_cut(monkeypatch, tile, few_keys):
    monkeypatch.setattr(attention, "_FEW_KEYS", few_keys)
    monkeypatch.setattr(attention, "_TILE", tile)
    qkv = [torch.randn(2, n, 3, 8, dtype=torch.float64).transpose(1, 2) for n in (19, 11, 11)]
    expected = with_gradients(F.scaled_dot_product_attention, *qkv)
    assert_close(with_gradients(attention.attention, *qkv), expected)


def test_tiled_attention_in_bf16_is_within_rounding(monkeypatch):
    monkeypatch.setattr(attention, "_TILE", 64 * 512)
    qkv = [torch.randn(1, 2, 512, 64).bfloat16() for _ in range(3)]
    expected = with_gradients(F.scaled_dot_product_attention, *(t.double() for t in qkv))
    assert max(errors(with_gradients(attention.attention, *qkv), expected)) < 2**-7


@pytest.mark.parametrize(
    ("options", "tiled"),
    [
        ({"attn_mask": None, "dropout_p": 0.0}, True),
        ({"attn_mask": torch.eye(5, dtype=torch.bool)}, False),
        ({"is_causal": True}, False),
        ({"scale": 2.0}, False),
    ],
)
def test_only_plain_attention_is_tiled(options, tiled):
    q = torch.randn(1, 2, 5, 8).bfloat16().requires_grad_()
    y = attention.tiled_on_cpu(F.scaled_dot_product_attention, q, q, q, **options)
    assert ("sba" in y.grad_fn.name()) == tiled


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 5), (1, 4, 2), (3, 9, 7)])
@pytest.mark.parametrize("layout", [(3, 1, 1), (3, 2, 1), (1, 1, 0)])
def test_a_frozen_convolution_is_exact_and_keeps_nothing(shape, layout):
    conv = nn.Conv2d(6, 40, *layout).double().requires_grad_(False)
    x = torch.randn(shape[0], 6, *shape[1:], dtype=torch.float64)
    expected = with_gradients(conv, x)
    with torch.autograd.graph.saved_tensors_hooks(lambda _: pytest.fail("kept"), lambda x: x):
        found = with_gradients(lambda x: convolution.convolution(conv, x), x)
    assert_close(found, expected)


def test_weights_stored_in_a_narrower_format_are_not_kept_as_cast_copies(unet):
    narrow = copy.deepcopy(unet.requires_grad_(False))
    weights = [m.weight for m in narrow.modules() if isinstance(m, nn.Linear)]
    for weight in weights:
        weight.data = weight.data.to(torch.float8_e4m3fn)
    unet.load_state_dict(narrow.state_dict())

    def gradient(model):
        adapter = random_adapter(model)
        with apply_adapter(model, adapter), Allocations(CPU) as memory:
            model(**unet_inputs()).sample.square().sum().backward()
        return adapter.lora_A[0].grad, memory.peak

    with ExitStack() as undo:
        load_frozen_weights(undo, view_of(narrow), CPU, torch.float32)
        (found, peak), (expected, plain_peak) = gradient(narrow), gradient(unet)
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert peak - plain_peak < sum(weight.nbytes for weight in weights) / 2


def test_injecting_changes_no_sample_and_no_gradient(unet):
    plain = copy.deepcopy(unet)
    inject_sba_into_diffusers_unet(unet)
    unet.requires_grad_(True)  # someone who goes on to fine-tune the base
    for model in (plain, unet):
        model(**unet_inputs()).sample.square().mean().backward()
    assert_close([p.grad for p in unet.parameters()], [p.grad for p in plain.parameters()])
    with torch.no_grad():
        inputs = unet_inputs(dtype=torch.bfloat16)
        assert torch.equal(unet.bfloat16()(**inputs).sample, plain.bfloat16()(**inputs).sample)


def test_the_packs_copy_and_the_librarys_each_keep_their_own_operator():
    q = torch.randn(1, 2, 5, 8, requires_grad=True)
    ours = attention.attention(q, q, q)
    theirs = import_from_pack("sba_core.memory.layers.attention").attention(q, q, q)
    assert ours.grad_fn.name() != theirs.grad_fn.name()
    assert_close(torch.autograd.grad(ours.sum(), q), torch.autograd.grad(theirs.sum(), q))
