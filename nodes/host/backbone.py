"""The training backbone over ComfyUI's MODEL, CLIP and VAE."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import comfy.lora
import comfy.model_sampling as sampling
import comfy.sample
import comfy.samplers
import torch
import torch.nn.functional as F
from comfy.ldm.modules.diffusionmodules.util import timestep_embedding
from comfy.sdxl_clip import SDXLClipModel
from comfy.weight_adapter import WeightAdapterBase
from torch import Tensor

from ...sba_core.adapter.attachment import Attachment
from ...sba_core.adapter.lock import BY_WORDS, KEY, Lock, Prompt
from ...sba_core.adapter.stacked import UNetAdapter
from ...sba_core.errors import SBAError
from ...sba_core.model.backbone import Sampling, Text, time_mlp
from ...sba_core.model.hashing import WeightHash, hash_weights
from ...sba_core.model.lineage import Lineage
from ...sba_core.model.noise import NoiseSchedule
from .bypass import injected
from .lineage import lineage_of, with_patches
from .loading import name_of
from .prompts import WORDS
from .sampling import adapters_on, with_adapter
from .trainable import check_differentiable, patched, unload_other_models
from .unet import view_of_model

# The first is never initialised, and dynamic VRAM changes the format of the others.
_UNUSED = ("clip_l.transformer.text_projection.weight", "logit_scale")
_TIME_MLP = "diffusion_model.time_embed."


def _schedule_of(model: Any) -> NoiseSchedule:
    ours = model.get_model_object("model_sampling")
    rules = {sampling.EPS: "epsilon", sampling.V_PREDICTION: "v_prediction"}
    # By method, not by class: LCM, EDM and the others all derive from EPS.
    used = type(ours).calculate_denoised
    prediction = next((name for c, name in rules.items() if c.calculate_denoised is used), "")
    discrete = type(ours).timestep is sampling.ModelSamplingDiscrete.timestep
    alphas = 1 / (1 + ours.sigmas.cpu().double().square()) if discrete else None
    return NoiseSchedule.checked(prediction, alphas, model.model.diffusion_model.in_channels)


def _computing_in_fp32(vae: Any) -> Any:
    """Return the VAE, cast to fp32 as it is used. SDXL's overflows in fp16 and drifts in bf16."""
    vae.throw_exception_if_invalid()
    if (vae.latent_channels, vae.downscale_ratio) != (4, 8):
        raise SBAError("This VAE is not SDXL's. Use the model's own VAE.")
    if vae.vae_dtype == torch.float32:
        return vae
    precise = copy.copy(vae)
    precise.vae_dtype, precise.patcher = torch.float32, vae.patcher.clone()
    precise.patcher.set_model_compute_dtype(torch.float32)
    return precise


@torch.inference_mode()
def _weights(patcher: Any, prefix: str = "") -> dict[str, Any]:
    """Return each weight as loaded, whichever clone patched it since, and this one's patches."""

    def plain(patch: Any) -> Any:
        return (patch.name, patch.weights) if isinstance(patch, WeightAdapterBase) else patch

    found = type(patcher).get_key_patches(patcher, prefix)  # an adapted MODEL's own refuses
    return {
        key: (weight, [tuple(map(plain, patch)) for patch in patches])
        for key, ((weight, _), *patches) in found.items()
        if not key.endswith(_UNUSED)
    }


def _as_patched(patcher: Any) -> Any:
    others = patcher.object_patches, patcher.weight_wrapper_patches, patcher.injections
    return _weights(patcher), others, patcher.forced_hooks


def _literal(caption: str) -> str:
    """Keep ComfyUI from looking for an embedding's file, by a space that changes no token."""
    return caption.replace("embedding:", "embedding :")


def _conditioning(text: Text, words: Prompt) -> list[Any]:
    return [[text.context[None], {"pooled_output": text.pooled[None], WORDS: words}]]


def _plain_attention(_: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, **__: Any) -> Tensor:
    """Use torch's attention. Most of ComfyUI's lack a backward; its torch one turns cuDNN on."""
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class ComfyBackbone:
    """Trains on the model's weights, LoRAs and SBAs. Patches that steer sampling are left out."""

    def __init__(self, model: Any, clip: Any, vae: Any = None) -> None:
        """Wrap the models. Without a VAE, it can do all but encode and sample pictures."""
        self.name, self.unet = name_of(model), view_of_model(model)
        self.schedule = _schedule_of(model)
        self.device = model.load_device
        self.dtype = model.get_model_object("manual_cast_dtype") or model.model.get_dtype()
        check_differentiable(model)
        if not isinstance(getattr(clip, "cond_stage_model", None), SDXLClipModel):
            raise SBAError("The CLIP is missing or is not SDXL's pair of text encoders.")
        self._model, self._clip, self._vae = model, clip, vae and _computing_in_fp32(vae)
        self._decoder = vae  # in its own format, as VAE Decode uses it
        self._time_weights = with_patches(model, _TIME_MLP)
        self.locks: Sequence[Lock] = [
            wrapper.lock for wrapper in adapters_on(model) if wrapper.lock
        ]
        self.samplers: Sequence[str] = comfy.samplers.KSampler.SAMPLERS
        self.schedulers: Sequence[str] = comfy.samplers.KSampler.SCHEDULERS
        self._opened: Tensor | None = None  # in the call that is under way

    @cached_property
    def unet_hash(self) -> WeightHash:
        adapters = []
        for wrapper in adapters_on(self._model):
            parts = [wrapper.adapter.layer_tensors(), wrapper.strength]
            if wrapper.lock:
                kind = wrapper.original.metadata[KEY]  # in format 1, this differs with the trigger
                parts.append(wrapper.lock.triggers if kind == BY_WORDS else kind)
            adapters.append(parts)
        weights = _weights(self._model, "diffusion_model.")
        return hash_weights(weights, adapters, list(self._model.injections))

    @cached_property
    def vae_hash(self) -> WeightHash:
        scaling = self._model.model.latent_format
        return hash_weights(
            _as_patched(self._vae.patcher), type(scaling).__name__, scaling.scale_factor
        )

    @cached_property
    def clip_hash(self) -> WeightHash:
        clip = self._clip
        return hash_weights(_as_patched(clip.patcher), clip.layer_idx, clip.tokenizer_options)

    @cached_property
    @torch.inference_mode()
    def patch_hashes(self) -> dict[str, WeightHash]:
        model, clip = self._model, self._clip.patcher
        replaced = {
            k: v for k, v in model.object_patches.items() if k.startswith("diffusion_model")
        }
        parts = {
            "bypass LoRAs": injected(model),
            "CLIP's bypass LoRAs": injected(clip),
            "replaced layers": [*replaced.items(), *model.weight_wrapper_patches.items()],
        }
        return {name: hash_weights(part) for name, part in parts.items() if part}

    @cached_property
    def lineage(self) -> Lineage:
        return lineage_of(self._model, [wrapper.original for wrapper in adapters_on(self._model)])

    @torch.inference_mode()
    def encode_image(self, pixels: Tensor) -> Tensor:
        latent = self._model.model.process_latent_in(self._vae.encode(pixels[None]).float())
        return latent[0]

    def tokens(self, caption: str) -> list[int]:
        chunks = self._clip.tokenize(_literal(caption), return_word_ids=True, disable_weights=True)
        return [token for chunk in chunks["g"] for token, _, word in chunk if word]

    def encode_text(self, caption: str) -> Text:
        return self.encode_prompt(_literal(caption), disable_weights=True)

    @torch.inference_mode()
    def encode_prompt(self, prompt: str, **options: Any) -> Text:
        tokens = self._clip.tokenize(prompt, **options)
        context, pooled = self._clip.encode_from_tokens(tokens, return_pooled=True)
        return Text(context[0], pooled[0])

    @torch.inference_mode()
    def sample_image(
        self,
        adapter: UNetAdapter | None,
        positive: Text,
        negative: Text,
        how: Sampling,
        tick: Callable[[], None],
        words: Prompt = None,
    ) -> Tensor:
        model = with_adapter(self._model, adapter) if adapter else self._model
        width, height = how.size
        empty = torch.zeros(1, 4, height // 8, width // 8)
        latent = comfy.sample.sample(
            model,
            noise=comfy.sample.prepare_noise(empty, how.seed),
            steps=how.steps,
            cfg=how.cfg,
            sampler_name=how.sampler,
            scheduler=how.scheduler,
            positive=_conditioning(positive, words),
            negative=_conditioning(negative, words=()),
            latent_image=empty,
            callback=lambda *_: tick(),
            disable_pbar=True,
            seed=how.seed,
        )
        return self._decoder.decode(latent)[0]

    def free_memory(self, keep_encoders: bool = False) -> int:
        self._model, free = unload_other_models(self._model)
        self.unet = view_of_model(self._model)
        return free

    @contextmanager
    def denoising(self, whole: bool, prompt: str | None = None) -> Iterator[None]:
        model = self._model
        with patched(model, self.device if whole else model.offload_device), ExitStack() as earlier:
            for wrapper in adapters_on(model):  # a direct call of the UNet skips its wrappers
                if wrapper.steering.is_timed:
                    raise SBAError("An SBA Apply before this node must have no start, end or ramp.")
                if wrapper.lock and prompt is not None and not wrapper.lock.opens([prompt]):
                    continue
                frozen = wrapper.adapter.copy().requires_grad_(False).to(self.device)
                opens = partial(self._open_samples, wrapper.lock) if wrapper.lock else None
                earlier.enter_context(Attachment(frozen, self.unet, wrapper.strength, opens))
            earlier.callback(setattr, self, "_opened", None)
            yield

    def _open_samples(self, lock: Lock, _: object) -> Tensor | None:
        return None if self._opened is None else self._opened[:, self.locks.index(lock)]

    def embed_time(self, timesteps: Tensor) -> Tensor:
        sinusoids = timestep_embedding(timesteps, self.unet.module.model_channels)
        return time_mlp(
            sinusoids.to(self.dtype), self._time_weights, f"{_TIME_MLP}0", f"{_TIME_MLP}2"
        )

    def predict(
        self,
        noisy: Tensor,
        timesteps: Tensor,
        context: Tensor,
        pooled: Tensor,
        sizes: Tensor,
        opened: Tensor | None = None,
    ) -> Tensor:
        self._opened = opened
        embedded = self._model.model.embedder(sizes.flatten()).view(len(sizes), -1)
        y = torch.cat([pooled, embedded.to(pooled)], 1)
        options = {"optimized_attention_override": _plain_attention}
        return self.unet.module(noisy, timesteps, context, y, None, options)
