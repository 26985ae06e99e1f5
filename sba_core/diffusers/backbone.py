"""The training backbone over a diffusers pipeline."""

import gc
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from ..adapter.attachment import Attachment
from ..adapter.lock import Lock, Prompt
from ..adapter.stacked import UNetAdapter
from ..memory.weights import load_frozen_weights
from ..model import sampler
from ..model.backbone import Sampling, Text, time_mlp
from ..model.hashing import WeightHash, hash_weights
from ..model.lineage import Lineage, sampled_layers, signs_of
from ..model.noise import NoiseSchedule
from ..model.prompts import CHUNK, weighted_parts
from ..settings import ModelSettings
from .dtypes import dtypes_for
from .finding import find_model
from .loading import load_pipeline
from .unet import view_of

_WORDS = CHUNK - 2  # tokens of a chunk, between its two marks
_KEPT_WHOLE = 8  # tokens, below which a part of a prompt is not split between two chunks
_RESERVE = 500_000_000  # bytes of a card, for the desktop and for kernels not yet loaded


def _named_weights(encoder: Any) -> dict[str, Tensor]:
    """Return a text encoder's weights, by the same names in every release of transformers."""
    return {name.removeprefix("text_model."): p for name, p in encoder.named_parameters()}


def _best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


class DiffusersBackbone:
    """Takes the pipeline's parts for one run, and lets go of the text encoders when it starts."""

    samplers: Sequence[str] = ("euler",)
    schedulers: Sequence[str] = ("simple",)

    def __init__(
        self, pipeline: Any, device: torch.device, name: str = "", dtype: torch.dtype | None = None
    ) -> None:
        """`dtype` is the one to compute in, and by default that of the UNet's weights."""
        self._unet = pipeline.unet.requires_grad_(False)
        self.name, self.unet = name, view_of(self._unet)
        self.device, self.dtype = device, dtype or self._unet.dtype
        self.patch_hashes: dict[str, WeightHash] = {}
        self.locks: Sequence[Lock] = ()
        scheduler = pipeline.scheduler
        kind = scheduler.config.get("prediction_type")
        alphas = getattr(scheduler, "alphas_cumprod", None)
        if alphas is not None and scheduler.config.get("rescale_betas_zero_snr"):
            from diffusers import DDPMScheduler  # some schedulers carry that setting but ignore it

            alphas = DDPMScheduler.from_config(scheduler.config).alphas_cumprod
        self.schedule = NoiseSchedule.checked(kind, alphas, self._unet.config.in_channels)
        self._vae = pipeline.vae.float()  # SDXL's VAE overflows in fp16
        self._encoders = [pipeline.text_encoder, pipeline.text_encoder_2]
        self._loaded: list[Any] = [self._vae, *self._encoders]  # those that may be on the device
        self._tokenizer = pipeline.tokenizer
        self._pads = [pipeline.tokenizer.pad_token_id, pipeline.tokenizer_2.pad_token_id]

    @classmethod
    def load(cls, model: str | os.PathLike[str], settings: ModelSettings) -> "DiffusersBackbone":
        """Load a checkpoint, a diffusers folder or a Hugging Face id, for the best device."""
        device = _best_device()
        dtypes = dtypes_for(settings, device)
        name = Path(os.path.abspath(model)).name  # noqa: PTH100, as a link's target may be a hash
        return cls(load_pipeline(find_model(model), dtypes.weights), device, name, dtypes.compute)

    @classmethod
    @contextmanager
    def borrowing(cls, pipeline: Any) -> Iterator["DiffusersBackbone"]:
        """Use a caller's pipeline, and leave each of its parts as it was found."""
        view_of(pipeline.unet)  # which refuses any model but SDXL
        with ExitStack() as undo:
            for part in (pipeline.vae, pipeline.text_encoder, pipeline.text_encoder_2):
                undo.callback(nn.Module.to, part, part.device, part.dtype)
            for p in pipeline.unet.parameters():
                undo.callback(p.requires_grad_, p.requires_grad)
            device = pipeline.unet.device
            yield cls(pipeline, _best_device() if device.type == "cpu" else device)

    @property
    def usual_side(self) -> int:
        return 8 * (self._unet.config.sample_size or 128)

    @cached_property
    def unet_hash(self) -> WeightHash:
        return hash_weights("diffusers", self._unet.state_dict())

    @cached_property
    def vae_hash(self) -> WeightHash:
        unseen = attrgetter("scaling_factor", "norm_num_groups", "act_fn")  # in the weights
        return hash_weights("diffusers", self._vae.state_dict(), unseen(self._vae.config))

    @cached_property
    def clip_hash(self) -> WeightHash:
        unseen = attrgetter("hidden_act", "num_attention_heads", "eos_token_id")  # in the weights
        encoders = [(_named_weights(encoder), unseen(encoder.config)) for encoder in self._encoders]
        vocabulary = json.dumps(self._tokenizer.get_vocab(), sort_keys=True)
        return hash_weights("diffusers", encoders, vocabulary, self._pads)

    @cached_property
    def lineage(self) -> Lineage:
        layers = self.unet.linears
        signs = signs_of(layers[name].weight for name in sampled_layers(layers))
        return Lineage(signs, frozenset(), self.schedule.v_prediction)

    def _load_only(self, *parts: Any) -> None:
        """Put these on the device, and the other encoders off it. A move visits every weight."""
        if self._loaded != list(parts):
            for part in self._loaded:
                part.cpu()
            self._loaded = list(parts)
            for part in parts:
                part.to(self.device)

    def encode_image(self, pixels: Tensor) -> Tensor:
        self._load_only(self._vae)
        image = pixels[None].to(self.device).movedim(3, 1) * 2 - 1  # channels last is faster
        latent = self._vae.encode(image).latent_dist.mode()[0]
        return latent * float(self._vae.config.scaling_factor)

    def tokens(self, caption: str) -> list[int]:
        return self._tokenizer(caption, verbose=False, add_special_tokens=False).input_ids

    def encode_text(self, caption: str) -> Text:
        return self._encode([(token, 1.0) for token in self.tokens(caption)])

    def encode_prompt(self, prompt: str) -> Text:
        weighted: list[tuple[int, float] | None] = []
        for part, weight in weighted_parts(prompt):
            tokens, room = self.tokens(part), -len(weighted) % _WORDS
            if room < len(tokens) < _KEPT_WHOLE:  # as in ComfyUI, it moves to the next chunk
                weighted += [None] * room
            weighted += [(token, weight) for token in tokens]
        with torch.no_grad():
            return Text(*(part.cpu() for part in self._encode(weighted)))

    def _encode(self, weighted: Sequence[tuple[int, float] | None]) -> Text:
        """Encode tokens in chunks, of which None pads the end.

        A weight scales how far a token's encoding lies from that of the empty prompt.
        """
        self._load_only(*self._encoders)
        # One tokenizer for both encoders, as in ComfyUI: the second would read "!" as padding.
        first, last = self._tokenizer("").input_ids
        starts = range(0, len(weighted) or 1, _WORDS)
        chunks = [list(filter(None, weighted[at : at + _WORDS])) for at in starts]
        if has_weights := any(weight != 1 for chunk in chunks for _, weight in chunk):
            chunks.append([])
        outputs = []
        for encoder, pad in zip(self._encoders, self._pads, strict=True):
            ids = [[first, *(t for t, _ in c), last] + [pad] * (_WORDS - len(c)) for c in chunks]
            tokens = torch.tensor(ids, device=self.device)
            outputs.append(encoder(tokens, output_hidden_states=True))
        context = torch.cat([output.hidden_states[-2] for output in outputs], -1)
        if has_weights:
            rows = [[1, *(w for _, w in c)] + [1] * (_WORDS + 1 - len(c)) for c in chunks[:-1]]
            context = context[-1].lerp(context[:-1], context.new_tensor(rows)[..., None])
        return Text(context.flatten(0, 1), outputs[1].text_embeds[0])

    def sample_image(
        self,
        adapter: UNetAdapter | None,
        positive: Text,
        negative: Text,
        how: Sampling,
        tick: Callable[[], None],
        words: Prompt = None,
    ) -> Tensor:
        self._load_only()
        with ExitStack() as undo:
            load_frozen_weights(undo, self.unet, self.device, self.dtype)
            if adapter and (not adapter.lock or adapter.lock.opens(words)):
                undo.enter_context(Attachment(adapter.to(self.device), self.unet))
            latent = sampler.sample(self, positive, negative, how, seen=lambda _: tick())
        self._load_only(self._vae)
        with torch.no_grad():
            image = self._vae.decode(latent / self._vae.config.scaling_factor)
        return (image.sample[0].permute(1, 2, 0) / 2 + 0.5).clamp(0, 1)

    def free_memory(self, keep_encoders: bool = False) -> int:
        self._load_only()
        if self._encoders and not keep_encoders:
            self._encoders = []
            gc.collect()
        if self.device.type not in ("cuda", "xpu"):  # the others share the system's memory
            to_be_freed = sum(p.nbytes for part in self._encoders for p in part.parameters())
            return psutil.virtual_memory().available + to_be_freed
        backend = torch.get_device_module(self.device)
        backend.empty_cache()
        return backend.mem_get_info(self.device)[0] - _RESERVE

    def denoising(self, whole: bool, prompt: str | None = None) -> AbstractContextManager[None]:
        return nullcontext()

    def embed_time(self, timesteps: Tensor) -> Tensor:
        sinusoids = self._unet.time_proj(timesteps).to(self.dtype)
        return time_mlp(sinusoids, self.unet.time_mlp.state_dict(), "linear_1", "linear_2")

    def predict(
        self,
        noisy: Tensor,
        timesteps: Tensor,
        context: Tensor,
        pooled: Tensor,
        sizes: Tensor,
        opened: Tensor | None = None,
    ) -> Tensor:
        added = {"text_embeds": pooled, "time_ids": sizes}
        return self._unet(noisy, timesteps, context, added_cond_kwargs=added).sample
