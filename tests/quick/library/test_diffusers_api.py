import copy

import numpy as np
import pytest
import torch
from accelerate import cpu_offload
from diffusers import AutoPipelineForImage2Image, AutoPipelineForInpainting, UNet2DConditionModel
from peft import LoraConfig
from support import answer, locked_adapter, random_adapter, stir, texture, unet_inputs
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from harness.checkpoints import SDXL_UNET
from sba_core import (
    Adalite,
    SBAError,
    apply_adapter,
    configure_sba_optimizer,
    inject_sba_into_diffusers_unet,
    load_adapter,
    remove_sba_from_diffusers_unet,
    save_adapter,
)


def generate(pipeline):
    generator = torch.Generator().manual_seed(0)
    return pipeline("a red circle", num_inference_steps=3, generator=generator, output_type="np")[0]


def test_an_ordinary_pipeline_call_uses_the_adapter_until_it_is_removed(pipeline, tmp_path):
    base = generate(pipeline)
    save_adapter(random_adapter(pipeline.unet), tmp_path / "a.safetensors")
    handle = apply_adapter(pipeline.unet, load_adapter(tmp_path / "a.safetensors"))
    assert np.abs(generate(pipeline) - base).mean() > 1e-3
    handle.strength = 0.0
    assert np.array_equal(generate(pipeline), base)
    handle.strength = 1.0
    handle.remove()
    assert np.array_equal(generate(pipeline), base)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in pipeline.unet.modules())


def test_the_articles_training_loop_learns(unet):
    adapter = inject_sba_into_diffusers_unet(unet, rank=8, num_bases=4)
    optimizer = configure_sba_optimizer(unet, lr=5e-3, lr_gate=1e-3)
    assert isinstance(optimizer, Adalite)
    assert [group["lr"] for group in optimizer.param_groups] == [5e-3, 1e-3]
    assert [id(p) for p in optimizer.param_groups[1]["params"]] == [
        id(adapter.gate_weight),
        id(adapter.gate_bias),
    ]
    unet.enable_gradient_checkpointing()
    start, losses = [p.clone() for p in adapter.parameters()], []
    for _ in range(20):
        with torch.autocast("cpu", torch.bfloat16):
            loss = unet(**unet_inputs()).sample.float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    assert not any(torch.equal(p, q) for p, q in zip(adapter.parameters(), start, strict=True))
    assert adapter.gate_centre.any()


@pytest.mark.parametrize("key", ["sba_t_emb", "sba_c_emb"])
def test_added_conditions_override_the_unets_own_embeddings(unet, key):
    apply_adapter(unet, random_adapter(unet))
    inputs = unet_inputs()
    added, own = inputs["added_cond_kwargs"], unet(**inputs).sample
    t_emb = unet.time_embedding(unet.time_proj(inputs["timestep"]))
    added[key] = t_emb if key == "sba_t_emb" else added["text_embeds"]
    assert_close(unet(**inputs).sample, own)
    added[key] = added[key] + 3
    assert not torch.allclose(unet(**inputs).sample, own, atol=1e-4)


def test_an_adapter_for_another_model_is_refused_and_leaves_no_hook(unet):
    with torch.device("meta"):
        sdxl = UNet2DConditionModel(**SDXL_UNET)
    with pytest.raises(SBAError, match=r"another model.*\(64, 64\).*\(640, 2048\)"):
        apply_adapter(sdxl, random_adapter(unet))
    assert not any(m._forward_hooks for m in sdxl.modules())


def test_other_models_are_refused():
    refiner = {"cross_attention_dim": 1280, "projection_class_embeddings_input_dim": 2560}
    for config, message in (({}, "not an SDXL UNet"), ({**SDXL_UNET, **refiner}, "refiner")):
        with torch.device("meta"):
            other = UNet2DConditionModel(**config)
        with pytest.raises(SBAError, match=message):
            inject_sba_into_diffusers_unet(other)


def test_an_optimizer_needs_an_adapter(unet):
    with pytest.raises(SBAError, match="inject_sba_into_diffusers_unet first"):
        configure_sba_optimizer(unet)


def test_several_adapters_add_up_and_leave_in_any_order(unet):
    base, adapters = answer(unet), [random_adapter(unet, seed) for seed in (0, 1)]
    with apply_adapter(unet, adapters[1], 0.7):
        second = answer(unet)
    handles = [apply_adapter(unet, adapters[n], s) for n, s in ((0, 1.0), (1, 0.3), (1, 0.1))]
    assert not torch.allclose(answer(unet), second, atol=1e-2)
    handles[2].strength = 0.4
    handles[0].remove()
    assert_close(answer(unet), second, atol=1e-4, rtol=0)
    for handle in handles:
        handle.remove()
    assert torch.equal(answer(unet), base)


def test_removing_an_injection_restores_the_unet_exactly(unet):
    def everything():
        modules = [
            (set(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in unet.modules()
        ]
        return modules, [p.requires_grad for p in unet.parameters()], answer(unet).tolist()

    unet.conv_in.requires_grad_(False)
    before = everything()
    for rank in (2, 4):
        stir(inject_sba_into_diffusers_unet(unet, rank))
    assert everything()[2] != before[2]
    remove_sba_from_diffusers_unet(unet)
    assert everything() == before
    with pytest.raises(SBAError, match="no adapter"):
        remove_sba_from_diffusers_unet(unet)


def test_the_adapter_follows_the_unets_format_and_device_and_stays_in_fp32(unet):
    apply_adapter(unet, adapter := random_adapter(unet))
    expected = answer(unet)
    assert_close(answer(unet.to(torch.float64), dtype=torch.float64).float(), expected)
    narrow = answer(unet.to(torch.bfloat16), dtype=torch.bfloat16).float()
    assert (narrow - expected).norm() < 0.05 * expected.norm()
    assert {p.dtype for p in adapter.parameters()} == {torch.float32}
    if card := torch.accelerator.current_accelerator(check_available=True):
        inputs = tree_map(lambda tensor: tensor.to(card), unet_inputs(dtype=torch.bfloat16))
        assert (unet.to(card)(**inputs).sample.cpu() - expected).norm() < 0.05 * expected.norm()


OFFLOADS = {
    "model": lambda pipeline: pipeline.enable_model_cpu_offload(device="cpu"),
    # On the UNet alone: with a CPU as the card, accelerate fails on the text encoders.
    "sequential": lambda pipeline: cpu_offload(pipeline.unet, torch.device("cpu")),
}


@pytest.mark.parametrize("kind", OFFLOADS)
@pytest.mark.parametrize("offload_first", [False, True])
def test_cpu_offload(new_pipeline, kind, offload_first):
    plain, pipeline = new_pipeline(), new_pipeline()
    base = generate(plain)
    if offload_first:
        OFFLOADS[kind](pipeline)
    for each in (plain, pipeline):
        torch.manual_seed(0)
        stir(inject_sba_into_diffusers_unet(each.unet, 4))
    if not offload_first:
        OFFLOADS[kind](pipeline)
    assert pipeline.unet.conv_in.weight.is_meta == (kind == "sequential")
    assert_close(generate(pipeline), generate(plain), atol=1e-4, rtol=0)
    remove_sba_from_diffusers_unet(pipeline.unet)
    assert_close(generate(pipeline), base, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("lora_first", [False, True])
def test_a_peft_lora_comes_fuses_and_goes_beside_an_adapter(unet, lora_first, dora):
    def add_lora(to):
        torch.manual_seed(0)
        layers = ["to_q", "to_k", "to_v", "to_out.0"]
        to.add_adapter(
            LoraConfig(r=4, target_modules=layers, init_lora_weights=False, use_dora=dora)
        )

    adapter, merged = random_adapter(unet), copy.deepcopy(unet)
    with apply_adapter(unet, adapter):
        alone = answer(unet)
    add_lora(merged)
    merged.fuse_lora()
    merged.unload_lora()
    apply_adapter(merged, adapter)
    steps = [lambda: apply_adapter(unet, adapter), lambda: add_lora(unet)]
    for step in reversed(steps) if lora_first else steps:
        step()
    assert_close(answer(unet), answer(merged), atol=1e-3, rtol=0)
    assert not torch.allclose(answer(unet), alone, atol=1e-2)
    unet.unload_lora()
    assert torch.equal(answer(unet), alone)


@pytest.mark.parametrize("kind", [AutoPipelineForImage2Image, AutoPipelineForInpainting])
def test_img2img_and_inpainting_with_a_lock(pipeline, kind):
    adapter, other = locked_adapter(pipeline, "zwx"), kind.from_pipe(pipeline)
    given = {"image": texture(), "strength": 0.8, "num_inference_steps": 4, "output_type": "np"}
    if kind is AutoPipelineForInpainting:
        given["mask_image"] = texture(seed=1).convert("L")

    def painted():
        generator = [torch.Generator().manual_seed(seed) for seed in (0, 1)]
        return other(["zwx, a red circle", "a red circle"], generator=generator, **given).images

    base = painted()
    with apply_adapter(pipeline.unet, adapter, force_open=True):
        forced = painted()
    with apply_adapter(pipeline.unet, adapter):
        assert np.array_equal(painted(), [forced[0], base[1]])
    assert np.abs(forced[0] - base[0]).mean() > 1e-3
