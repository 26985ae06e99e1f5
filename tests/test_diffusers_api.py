import numpy as np
import pytest
import torch
from diffusers import UNet2DConditionModel
from support import random_adapter, unet_inputs
from torch.testing import assert_close

from harness.checkpoints import SDXL_UNET
from sba_core import (
    Adalite,
    SBAError,
    apply_adapter,
    configure_sba_optimizer,
    inject_sba_into_diffusers_unet,
    load_adapter,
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
