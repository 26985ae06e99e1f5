import copy
import gc

import pytest
import reference
import torch
from support import same_weights
from torch import nn
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from sba_core import Adalite
from sba_core.optim.adalite import ADAPTER_PRESET, StackedParameter
from sba_core.optim.whitening import whitened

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
    values = (U.mT @ whitened(g) @ V.mT).diagonal(dim1=1, dim2=2)
    assert values.min() > 0.5 * values.max()
    assert values.norm(dim=1) / g.norm(dim=(1, 2)) == pytest.approx([1] * 5, rel=1e-4)
    assert not whitened(torch.zeros(shape)).any()


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("shape", [(11, 3), (5, 2, 3, 3), (2, 40)])
def test_a_large_tensor_is_updated_in_parts_to_the_same_result(shape, options, monkeypatch):
    monkeypatch.setattr("sba_core.optim.adalite._PART", 12)
    test_steps_match_the_equations(shape, options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_far_below_the_spacing_of_16_bits_add_up(dtype):
    start, spacing = torch.full((64, 64), 1.5, dtype=dtype), torch.finfo(dtype).eps
    optimizer = Adalite([p := nn.Parameter(start.clone())], 0, weight_decay=0, **ADAPTER_PRESET)
    p.grad, random_state = torch.ones_like(p), torch.get_rng_state()
    optimizer.step()
    assert torch.equal(p, start)
    optimizer.param_groups[0]["lr"] = spacing / 50
    for _ in range(200):
        optimizer.step()
    assert (start.float() - p.float()).mean().item() == pytest.approx(4 * spacing, rel=0.03)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_convolutions_frozen_parameters_and_sparse_gradients():
    def trained(fused):
        torch.manual_seed(0)
        layers = nn.Embedding(9, 6, sparse=True), nn.Conv2d(3, 8, 3), nn.GELU(), nn.Conv2d(8, 1, 1)
        model = nn.Sequential(*layers).to(torch.bfloat16, memory_format=torch.channels_last)
        frozen, x = model[1].bias.requires_grad_(False).clone(), torch.randint(9, (4, 3, 6))
        optimizer, losses = Adalite(model.parameters(), 0.01, fused=fused, trust_ratio=False), []
        for _ in range(30):
            losses.append(loss := (model(x).float() - 1).square().mean())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert losses[-1] < 0.2 * losses[0]
        assert torch.equal(model[1].bias, frozen) and model[1].bias not in optimizer.state
        return model

    assert same_weights(trained(fused=True), trained(fused=False))


def test_transformers_trainer_fuses_and_resumes_a_model_with_tied_weights(tmp_path):
    text = torch.arange(64).view(8, 8) % 11

    def trained(fused, resume=None):
        torch.manual_seed(0)
        config = GPT2Config(vocab_size=11, n_positions=8, n_embd=16, n_layer=1, n_head=2)
        model = GPT2LMHeadModel(config).bfloat16()
        arguments = TrainingArguments(
            tmp_path / str(fused), max_steps=20, save_steps=10, logging_steps=1, max_grad_norm=0
        )
        arguments.gradient_checkpointing, arguments.dataloader_pin_memory = True, False
        optimizer = Adalite, {"lr": 0.02, "fused": fused, **ADAPTER_PRESET}
        rows = [{"input_ids": row, "labels": row} for row in text]
        trainer = Trainer(model, arguments, train_dataset=rows, optimizer_cls_and_kwargs=optimizer)
        trainer.train(resume_from_checkpoint=resume)
        losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
        assert losses[-1] < 0.5 * losses[0]
        assert model.lm_head.weight is model.transformer.wte.weight
        return model

    fused = trained(True)
    assert same_weights(fused, trained(False))
    assert same_weights(fused, trained(True, str(tmp_path / "True" / "checkpoint-10")))
