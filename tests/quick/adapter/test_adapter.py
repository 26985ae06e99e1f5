import copy
from contextlib import ExitStack

import pytest
import reference
import torch
from diffusers import UNet2DConditionModel
from support import random_adapter, stir, unet_inputs
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from harness.checkpoints import SDXL_UNET
from sba_core import (
    LinearWithSBA,
    SBAError,
    SpectralBasisAdapter,
    UNetAdapter,
    apply_adapter,
    inject_sba_into_diffusers_unet,
)
from sba_core.adapter import equation
from sba_core.diffusers.unet import view_of
from sba_core.memory.recompute import Recompute, recompute
from sba_core.settings import AdapterSettings

EXACT = {"rtol": 1e-9, "atol": 1e-11}
ALL_LAYERS = {"inject_into_ffn": True, "inject_into_resnet": True}


def gradients(adapter):
    """The adapter's gradients, laid out by layer as its weights are."""
    holder = copy.deepcopy(adapter)
    for target, source in zip(holder.parameters(), adapter.parameters(), strict=True):
        target.data = source.grad
    adapter.zero_grad()
    return holder.layer_tensors()


def test_one_layer_matches_the_equation():
    linear, adapter = torch.nn.Linear(6, 5), stir(SpectralBasisAdapter(6, 5, 3, 4, 7, 2), 0.5)
    layer = LinearWithSBA(linear, adapter).double()
    x, z = torch.randn(3, 11, 6).double(), torch.randn(3, 9).double()
    tensors = dict(adapter.named_parameters())
    ours, slow = layer(x, z[:, :7], z[:, 7:]), linear(x) + reference.sba(tensors, x, z)
    assert_close(ours, slow, **EXACT)
    grads = [torch.autograd.grad(y.square().sum(), tensors.values()) for y in (ours, slow)]
    assert_close(*grads, **EXACT)
    assert not linear.weight.requires_grad
    assert set(linear.state_dict()) < set(layer.state_dict())


def test_bases_start_as_the_identity_and_rotations():
    bank = SpectralBasisAdapter(8, 8, rank=5).basis_bank
    assert torch.equal(bank[0], torch.eye(5))
    assert_close(bank @ bank.mT, torch.eye(5).expand(4, 5, 5))
    assert not torch.allclose(bank[1], bank[2])


@pytest.mark.parametrize("flags", [{}, ALL_LAYERS])
def test_unet_output_and_gradients_match_the_equation(unet, flags):
    unet.double().requires_grad_(False)
    adapter, inputs = random_adapter(unet, **flags).double(), unet_inputs(3, dtype=torch.float64)
    with apply_adapter(unet, adapter, 0.7):
        ours = unet(**inputs).sample
        ours.square().sum().backward()
        with torch.no_grad():
            assert_close(unet(**inputs).sample, ours, **EXACT)

    layers = {
        layer: {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}
        for layer, tensors in adapter.layer_tensors().items()
    }
    t_emb = unet.time_embedding(unet.time_proj(inputs["timestep"]).double())
    z = torch.cat([t_emb, inputs["added_cond_kwargs"]["text_embeds"]], 1)
    reference.hook_sba(unet, layers, z, 0.7)
    slow = unet(**inputs).sample
    slow.square().sum().backward()
    assert_close(ours, slow, **EXACT)
    expected = {layer: {n: t.grad for n, t in named.items()} for layer, named in layers.items()}
    assert_close(gradients(adapter), expected, **EXACT)


@pytest.mark.parametrize("by", ["the loop", "diffusers"])
def test_checkpointed_equals_plain_with_two_calls_before_one_backward(unet, by):
    adapter = random_adapter(unet.requires_grad_(False), **ALL_LAYERS)
    runs = []
    unet.mid_block.attentions[0].transformer_blocks[0].attn1.register_forward_hook(
        lambda *_: runs.append(1)
    )

    def backward():
        sum(unet(**unet_inputs(seed=seed)).sample.square().sum() for seed in (1, 2)).backward()
        return gradients(adapter)

    with apply_adapter(unet, adapter):
        plain = backward()
        if by == "diffusers":
            unet.enable_gradient_checkpointing()
        with ExitStack() as undo:
            if by == "the loop":
                view = view_of(unet)
                recompute(undo, view, Recompute(True, blocks=frozenset(range(len(view.blocks)))))
            assert_close(backward(), plain, rtol=0, atol=0)
    assert len(runs) == 2 + 4


def test_full_size_sdxl_has_the_articles_parameters():
    with torch.device("meta"):
        view = view_of(UNet2DConditionModel(**SDXL_UNET))
    assert sum(p.numel() for p in view.module.parameters()) == 2_567_463_684
    adapter = UNetAdapter.create(view, AdapterSettings())
    assert len(adapter.layers) == 582
    assert sum(p.numel() for p in adapter.parameters()) == 30_478_616
    assert adapter.gate_weight.numel() + adapter.gate_bias.numel() == 5_962_008
    assert len(list(adapter.parameters())) == 8
    assert max(map(len, adapter.by_shared_input)) == 140
    for flag, added in (("inject_into_ffn", 140), ("inject_into_resnet", 17)):
        wider = UNetAdapter.create(view, AdapterSettings(rank=1, **{flag: True}))
        assert len(wider.layers) == 582 + added


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def test_gates_and_shared_inputs_are_batched(unet):
    adapter = random_adapter(unet)
    with torch.no_grad(), Counting() as base:
        unet(**unet_inputs())
    with apply_adapter(unet, adapter), torch.no_grad(), Counting() as adapted:
        unet(**unet_inputs())

    def added(op):
        return adapted.names.count(op) - base.names.count(op)

    blocks = sum(layer.name.endswith("attn1.to_q") for layer in adapter.layers)
    assert (added("addmm"), added("_softmax")) == (1, 1)
    # Mixing, folding and the text once each; then six inputs a block, q, k and v being one.
    assert added("bmm") == 3 + 6 * blocks
    assert added("addmm_") == len(adapter.layers) == 10 * blocks


def test_a_new_adapter_changes_nothing_and_keeps_the_keys(unet):
    before, keys = unet(**unet_inputs()).sample, list(unet.state_dict())
    inject_sba_into_diffusers_unet(unet, **ALL_LAYERS)
    assert_close(unet(**unet_inputs()).sample, before)
    assert list(unet.state_dict()) == keys
    assert not any(p.requires_grad for p in unet.parameters())


def test_two_unets_share_no_state(unet):
    other = copy.deepcopy(unet)
    apply_adapter(unet, random_adapter(unet, 1))
    apply_adapter(other, random_adapter(other, 2))
    alone = unet(**unet_inputs()).sample
    unet.mid_block.register_forward_pre_hook(lambda *_: other(**unet_inputs(3, seed=9)) and None)
    assert torch.equal(unet(**unet_inputs()).sample, alone)


def test_centring_the_gates_keeps_the_function(unet):
    adapter = random_adapter(unet)
    apply_adapter(unet, adapter)
    before = unet(**unet_inputs()).sample
    adapter.centre_gates(torch.randn(288))
    assert_close(unet(**unet_inputs()).sample, before, rtol=1e-4, atol=1e-4)


def test_gates_stay_fp32_under_autocast():
    z, weight, bias = torch.randn(2, 9), torch.randn(5, 3, 9), torch.randn(5, 3)
    bank = torch.randn(5, 3, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        M = equation.mixing(z.bfloat16(), weight, bias, bank)
    assert torch.equal(M, equation.mixing(z.bfloat16().float(), weight, bias, bank))


def test_tiles_take_their_own_samples_mixing():
    x, MA = torch.randn(6, 5, 8), torch.randn(2, 4, 8)
    assert_close(equation.down(x, MA), equation.down(x, MA.repeat_interleave(3, 0)))
    with pytest.raises(SBAError, match="5 samples"):
        equation.down(x[:5], MA)


def test_layers_given_inputs_of_their_own_still_match(unet):
    """Attention patches do this, so that q, k and v no longer read one tensor."""
    apply_adapter(unet, random_adapter(unet))
    shared = unet(**unet_inputs()).sample
    for name, module in unet.named_modules():
        if name.endswith("to_k"):
            module.register_forward_pre_hook(lambda _, args: args[0].clone())
    assert_close(unet(**unet_inputs()).sample, shared, rtol=1e-4, atol=1e-5)


def test_bypassed_layers_are_an_error_not_a_weaker_adapter(unet):
    apply_adapter(unet, random_adapter(unet))
    unet.fuse_qkv_projections()
    with pytest.raises(SBAError, match="never ran"):
        unet(**unet_inputs())
