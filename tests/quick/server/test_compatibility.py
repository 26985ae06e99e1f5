"""The table in docs/compatibility.md, on a real server."""

import shutil

import pytest
import torch
from diffusers import UNet2DConditionModel
from safetensors.torch import save_file
from support import MINI, random_adapter, saved, texture
from twins import around, bare, check, install_twins, lora, near, patch, sample, sba, text

from harness.checkpoints import NARROW_UNET, empty_unet, random_unet_weights
from harness.graph import Graph
from harness.server import WorkflowError
from sba_core import load_adapter, save_adapter


@pytest.fixture(scope="module", autouse=True)
def _installed(server, shared_pipeline):
    for seed, name in enumerate(("twin", "other")):
        install_twins(server, shared_pipeline.unet, name, seed)
    save_adapter(random_adapter(shared_pipeline.unet), server.base / "models/sba/gated.safetensors")
    texture().save(server.base / "input" / "texture.png")


@pytest.fixture(scope="module")
def plain(server):
    return check(server, lambda graph, adapt: sample(graph, adapt(graph, graph.model)))


PATCHES = {
    "lora": lambda graph, model: lora(graph, model, "other"),
    "bypass_lora": lambda graph, model: lora(graph, model, "other", "LoraLoaderBypassModelOnly"),
    "second_sba": lambda graph, model: sba(graph, model, "other"),
    "pag": patch("PerturbedAttentionGuidance", scale=1.0),
    "sag": patch("SelfAttentionGuidance", scale=0.5, blur_sigma=2.0),
    "hypertile": patch("HyperTile", tile_size=32, swap_size=1, max_depth=1, scale_depth=False),
    "v_prediction": patch("ModelSamplingDiscrete", sampling="v_prediction", zsnr=True),
    "rescale_cfg": patch("RescaleCFG", multiplier=0.7),
}


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("name", PATCHES)
def test_model_patch(server, plain, name, first):
    patched = check(server, around(PATCHES[name], first))
    assert not torch.equal(patched, plain)


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_freeu(server, shared_pipeline, first):
    """On a random UNet that widens, as FreeU leaves one of even width alone."""
    folder = server.base / "models" / "diffusers" / "widening"
    config = {**shared_pipeline.unet.config, "block_out_channels": [32, 64, 64]}
    if not folder.exists():
        shutil.copytree(MINI, folder)
        (unet := UNet2DConditionModel.from_config(config)).save_pretrained(folder / "unet")
        install_twins(server, unet, "widening")
    freeu = patch("FreeU_V2", b1=1.3, b2=1.4, s1=0.9, s2=0.2)
    patched, unpatched = (
        check(server, around(each, first), Graph("diffusers/widening"), name="widening")
        for each in (freeu, bare)
    )
    assert not torch.equal(patched, unpatched)


def picture(graph):
    return graph.add("LoadImage", image="texture.png")[0]


def mask(graph):
    return graph.add("ImageToMask", image=picture(graph), channel="red")[0]


def controlnet(graph, model):
    links = {"positive": text(graph), "negative": graph.text(""), "image": picture(graph)}
    net = graph.add("RandomControlNet", model=graph.model)[0]
    span = {"strength": 1.0, "start_percent": 0.0, "end_percent": 1.0}
    control = graph.add("ControlNetApplyAdvanced", control_net=net, **links, **span)
    return sample(graph, model, positive=control[0], negative=control[1])


def regional(node, inputs):
    def workflow(graph, model):
        square = text(graph, "a blue square")
        part = graph.add(node, conditioning=square, strength=1.0, **inputs(graph))[0]
        both = graph.add("ConditioningCombine", conditioning_1=text(graph), conditioning_2=part)
        return sample(graph, model, positive=both[0])

    return workflow


def img2img(graph, model):
    latent = graph.add("VAEEncode", pixels=picture(graph), vae=graph.vae)[0]
    return sample(graph, model, latent_image=latent, denoise=0.7)


def inpainting(graph, model):
    links = {"pixels": picture(graph), "vae": graph.vae, "mask": mask(graph)}
    latent = graph.add("VAEEncodeForInpaint", grow_mask_by=2, **links)[0]
    return sample(graph, model, latent_image=latent)


def second_pass(graph, model):
    how = {"upscale_method": "bilinear", "scale_by": 1.5}
    larger = graph.add("LatentUpscaleBy", samples=sample(graph, model), **how)[0]
    return sample(graph, model, latent_image=larger, denoise=0.5)


def custom(guider, sampler, inputs):
    def workflow(graph, model):
        steps = {"scheduler": "karras", "steps": 3, "denoise": 1.0}
        return graph.add(
            "SamplerCustomAdvanced",
            noise=graph.add("RandomNoise", noise_seed=0)[0],
            guider=graph.add(guider, model=model, **inputs(graph))[0],
            sampler=graph.add("KSamplerSelect", sampler_name=sampler)[0],
            sigmas=graph.add("BasicScheduler", model=model, **steps)[0],
            latent_image=graph.empty(128),
        )[0]

    return workflow


def two_prompts(graph):
    texts = {"cond1": text(graph), "cond2": text(graph, "a cross"), "negative": graph.text("")}
    return texts | {"cfg_conds": 3.0, "cfg_cond2_negative": 2.0, "style": "regular"}


AREA = {"width": 64, "height": 128, "x": 64, "y": 0}
SAMPLINGS = {
    "controlnet": controlnet,
    "area": regional("ConditioningSetArea", lambda _: AREA),
    "mask": regional(
        "ConditioningSetMask", lambda g: {"mask": mask(g), "set_cond_area": "default"}
    ),
    "long_prompt": lambda g, model: sample(g, model, positive=text(g, "a blue cross, " * 30)),
    "cfg_1": lambda graph, model: sample(graph, model, cfg=1.0),
    "batch": lambda graph, model: sample(graph, model, latent_image=graph.empty(128, 3)),
    "img2img": img2img,
    "inpainting": inpainting,
    "second_pass": second_pass,
    "basic_guider": custom("BasicGuider", "dpmpp_sde", lambda g: {"conditioning": text(g)}),
    "dual_guider": custom("DualCFGGuider", "heun", two_prompts),
}


@pytest.mark.parametrize("name", SAMPLINGS)
def test_sampling(server, plain, name):
    own = check(server, lambda graph, adapt: SAMPLINGS[name](graph, adapt(graph, graph.model)))
    assert not torch.equal(own, plain)


@pytest.mark.parametrize("patched", [bare, PATCHES["hypertile"]], ids=["batch", "hypertile"])
def test_gates_keep_to_their_samples(server, patched):
    """The twins' gates do nothing. These differ between the positive and the negative."""
    graph = Graph()
    base = patched(graph, graph.model)
    model, three = sba(graph, base, "gated"), graph.empty(128, 3)
    last = graph.add("LatentFromBatch", samples=three, batch_index=2, length=1)[0]
    links = [
        sample(graph, m, latent_image=latent)
        for m, latent in [(base, last), (model, last), (model, three)]
    ]
    without, single, batch = server.latents(graph, *links)
    assert near(single[0], batch[2], (single - without).norm())


def test_low_vram(server):
    def workflow(graph, adapt):
        model = adapt(graph, lora(graph, graph.model, "other"))
        return sample(graph, graph.add("Offloaded", model=model)[0])

    try:
        check(server, workflow)
    finally:
        server.request("/free", {"unload_models": True, "free_memory": True})


def merge(graph, first, second):
    return graph.add("ModelMergeSimple", model1=first, model2=second, ratio=0.5)[0]


def test_merge(server):
    def other(graph):
        return lora(graph, graph.model, "other")

    check(server, lambda g, adapt: sample(g, adapt(g, merge(g, g.model, other(g)))))


@pytest.mark.parametrize(
    "how", ["checkpoint", "model", "first_of_a_merge", "second_of_a_merge", "extracted_lora"]
)
def test_weights_are_refused(server, how):
    graph, name = Graph(), {"filename_prefix": "taken/a"}
    model = lora(graph, sba(graph, graph.model), "other")
    if how == "checkpoint":
        graph.add("CheckpointSave", model=model, clip=graph.clip, vae=graph.vae, **name)
    elif how == "model":
        graph.add("ModelSave", model=model, **name)
    elif how == "first_of_a_merge":
        graph.picture(sample(graph, merge(graph, model, graph.model)))
    elif how == "second_of_a_merge":
        graph.picture(sample(graph, merge(graph, graph.model, model)))
    else:
        change = graph.add("ModelMergeSubtract", model1=model, model2=graph.model, multiplier=1.0)
        kind = {"rank": 4, "lora_type": "standard", "bias_diff": False}
        graph.add("LoraSave", model_diff=change[0], **kind, **name)
    with pytest.raises(WorkflowError, match=r"has an SBA.*would be lost"):
        server.run(graph)
    assert not list(server.base.glob("output/taken/*"))


def test_the_model_before_the_loader_is_still_saved(server):
    graph = Graph()
    graph.picture(sample(graph, sba(graph, graph.model)))
    graph.add("ModelSave", model=graph.model, filename_prefix="kept/a")
    server.run(graph)
    assert list(server.base.glob("output/kept/*.safetensors"))


@pytest.mark.parametrize("stock", [True, False])
def test_refiner(server, stock):
    path = server.base / "models/checkpoints/refiner.safetensors"
    if not path.exists():
        depths = {"transformer_depth": [0, 0, 4, 4, 4, 4, 0, 0], "transformer_depth_middle": 1}
        shape = {"channel_mult": [1] * 4, "num_res_blocks": [2] * 4, "model_channels": 384}
        shape |= {
            "context_dim": 1280,
            "adm_in_channels": 2560,
            "transformer_depth_output": [0] * 12,
        }
        save_file(random_unet_weights(empty_unet(NARROW_UNET, **depths, **shape)), path)
    graph = Graph(path.name, stock)
    graph.add("SBASave", adapter=graph.load_adapter("twin.safetensors")[1], name="never")
    with pytest.raises(WorkflowError, match="ComfyUI loaded it as SDXLRefiner"):
        server.run(graph)


def test_training_on_top(server):
    graph = Graph()
    models = [adapt(graph, graph.model) for adapt in (lora, sba, bare)]
    settings = {"steps": 3, "optimizer": "adamw", "hold_out": False}
    nodes = [graph.train(graph.dataset(), "on_top", model=model, **settings) for model in models]
    shown = server.run(graph)
    on_lora, on_sba, on_base = (load_adapter(saved(server, shown[n.id])).lora_B[0] for n in nodes)
    assert (on_lora - on_sba).norm() < 0.05 * (on_lora - on_base).norm()
    a, b, base = server.latents(graph, *(sample(graph, node[0]) for node in nodes))
    assert near(a, b, (a - base).norm())
