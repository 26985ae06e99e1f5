import copy
import gc

import pytest
import reference
import torch
from support import same_weights
from torch import nn
from torch.testing import assert_close

from sba_core import Adalite
from sba_core.optim.adalite import ADAPTER_PRESET, StackedParameter, _whitened

SHAPES = [(), (1,), (1, 1), (7,), (5, 3), (4, 1), (4, 3, 2), (3, 2, 3, 3)]
VARIANTS = [{}, {"momentum": 0.9}, ADAPTER_PRESET]


def stepped(p, gradients, **options):
    optimizer = Adalite([p], lr=0.03, **options)
    for g in gradients:
        p.grad = g.clone()
        optimizer.step()
        assert torch.equal(p.grad, g)
    return p.detach()


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("shape", SHAPES)
def test_steps_match_the_equations(shape, options):
    theta = torch.randn(shape).double()
    gradients = [scale * torch.randn(shape).double() for scale in (1, 1e-3, 30, 0, 1, 2)]
    expected = reference.adalite(theta, gradients, 0.03, **options)
    assert_close(
        stepped(nn.Parameter(theta), gradients, **options), expected, rtol=1e-9, atol=1e-12
    )


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("shape", [(1,), (4,), (5, 3), (4, 3, 3)])
def test_each_layer_of_a_stack_has_its_own_statistics(shape, options):
    sizes = torch.tensor([0.0, 0.1, 10.0]).view(3, *[1] * len(shape)).double()
    theta = sizes * torch.randn(3, *shape)
    gradients = [sizes.roll(1) * torch.randn(3, *shape) + (step > 1) for step in range(4)]
    expected = [
        reference.adalite(theta[i], [g[i] for g in gradients], 0.03, **options) for i in range(3)
    ]
    ours = stepped(copy.deepcopy(StackedParameter(theta)), gradients, **options)
    assert_close(ours, torch.stack(expected), rtol=1e-9, atol=1e-12)


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(dtype)


def optimizer_for(model, **options):
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.003}]
    return Adalite(groups, lr=0.01, momentum=0.5, **options)


def fit(model, optimizer, steps, scheduler=None):
    for step in steps:
        x = torch.randn(6, 4, generator=torch.Generator().manual_seed(step))
        model(x.to(model[0].weight)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


@pytest.mark.filterwarnings("error")
def test_fused_equals_stepped_with_groups_and_a_scheduler():
    models = [network(), network(), network()]
    for model, fused, gamma in zip(models, (False, True, True), (0.5, 0.5, 1.0), strict=True):
        optimizer = optimizer_for(model, fused=fused)
        fit(model, optimizer, range(5), torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma))
    assert same_weights(models[0], models[1])
    assert not same_weights(models[1], models[2])


@pytest.mark.parametrize("ending", ["unfuse", "drop"])
def test_fused_frees_gradients_until_it_ends(ending):
    model = network()
    optimizer = optimizer_for(model, fused=True)
    model(torch.ones(4)).sum().backward()
    assert all(p.grad is None for p in model.parameters())
    assert not same_weights(model, network())

    before = copy.deepcopy(model)
    if ending == "unfuse":
        optimizer.unfuse()
    else:
        del optimizer
        gc.collect()
    model(torch.ones(4)).sum().backward()
    assert same_weights(model, before)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_dict_resumes_exactly(tmp_path, dtype, fused):
    whole, half = network(dtype), network(dtype)
    unbroken, first = optimizer_for(whole, fused=fused), optimizer_for(half, fused=fused)
    fit(whole, unbroken, range(6))
    fit(half, first, range(3))
    torch.save(first.state_dict(), tmp_path / "state")
    resumed = copy.deepcopy(half)
    second = optimizer_for(resumed, fused=fused, eps=1.0)
    second.load_state_dict(torch.load(tmp_path / "state"))
    fit(resumed, second, range(3, 6))
    assert same_weights(resumed, whole)
    assert_close(second.state_dict()["state"], unbroken.state_dict()["state"], rtol=0, atol=0)


def test_a_matrix_keeps_one_row_of_state():
    optimizer = Adalite([p := nn.Parameter(torch.randn(50, 7))], lr=0.1)
    assert optimizer.step(lambda: p.square().sum().backward() or 3.0) == 3.0
    assert optimizer.state[p]["second_moment"].numel() == 7


def test_impossible_settings_are_refused():
    with pytest.raises(ValueError, match="eps > 0"):
        Adalite(network().parameters(), lr=0.1, eps=0)


@pytest.mark.parametrize("options", VARIANTS)
def test_found_inf_skips_an_update_whole(options):
    p = nn.Parameter(torch.randn(5, 3))
    optimizer = Adalite([p], lr=0.03, **options)
    for skip in (1.0, 0.0, 1.0):
        before, state = p.clone(), copy.deepcopy(optimizer.state[p])
        p.grad = torch.randn(5, 3) / (1 - skip)
        optimizer.found_inf = torch.tensor(skip)
        optimizer.step()
        assert torch.equal(p, before) == bool(skip)
        assert p.isfinite().all()
    assert_close({**optimizer.state[p], "step": 2}, state)


@pytest.mark.parametrize("shape", [(5, 4, 64), (5, 64, 4), (5, 1, 64)])
def test_whitening_evens_out_a_gradients_singular_values(shape):
    U, _, V = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    g = 1e-12 * U * torch.logspace(0, -2, min(shape[1:])) @ V
    values = (U.mT @ _whitened(g) @ V.mT).diagonal(dim1=1, dim2=2)
    assert values.min() > 0.5 * values.max()
    assert values.norm(dim=1) / g.norm(dim=(1, 2)) == pytest.approx([1] * 5, rel=1e-4)
    assert not _whitened(torch.zeros(shape)).any()
