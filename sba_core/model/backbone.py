"""What the training loop needs from a host."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapter.lock import Lock, Prompt
from ..adapter.stacked import UNetAdapter
from ..adapter.unet import UNetView
from .hashing import WeightHash
from .lineage import Lineage
from .noise import NoiseSchedule


class Text(NamedTuple):
    context: Tensor  # [77 * chunks, width]
    pooled: Tensor  # [c_dim]


class Sampling(NamedTuple):
    """How to sample a picture. The default is Euler's method, on evenly spaced timesteps."""

    size: tuple[int, int]  # width, height
    seed: int
    steps: int
    cfg: float
    sampler: str = "euler"
    scheduler: str = "simple"

    @property
    def calls(self) -> int:
        """Euler's number of UNet calls. Without guidance, the negative prompt needs none."""
        return self.steps if self.cfg == 1 else 2 * self.steps


def time_mlp(sinusoids: Tensor, weights: Mapping[str, Tensor], first: str, second: str) -> Tensor:
    """Compute SDXL's time embedding by two named layers of a state dict on any device."""

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"].to(x), weights[f"{name}.bias"].to(x))

    return linear(second, F.silu(linear(first, sinusoids)))


class Backbone(Protocol):
    """A model in phases: encode the pictures, encode the captions, free memory, denoise."""

    name: str  # for the adapter's metadata; empty when unknown
    unet: UNetView
    schedule: NoiseSchedule
    device: torch.device
    dtype: torch.dtype  # of the UNet's activations
    locks: Sequence[Lock]  # of the frozen SBAs that are on the model
    samplers: Sequence[str]  # those that `sample_image` has, by ComfyUI's names
    schedulers: Sequence[str]

    @property
    def unet_hash(self) -> WeightHash:
        """A hash that changes with the weights, and with the LoRAs and SBAs on them."""

    @property
    def vae_hash(self) -> WeightHash:
        """A hash that changes whenever `encode_image` would give other latents."""

    @property
    def clip_hash(self) -> WeightHash:
        """A hash that changes whenever `encode_text` would give another text."""

    @property
    def patch_hashes(self) -> Mapping[str, WeightHash]:
        """Hash what changes the model beside its weights, by the name that a user knows it by."""

    @property
    def lineage(self) -> Lineage:
        """Describe the model, for an adapter's file to remember and to be compared with."""

    def encode_image(self, pixels: Tensor) -> Tensor:
        """[h, w, 3] in [0, 1] -> the scaled latent [4, h / 8, w / 8], computed in fp32."""

    def tokens(self, caption: str) -> list[int]:
        """Return its token ids, without the marks for the start, the end and padding."""

    def encode_text(self, caption: str) -> Text:
        """Encode the caption as literal text, in chunks of 75 tokens."""

    def encode_prompt(self, prompt: str) -> Text:
        """Encode a prompt as the host does when it samples."""

    def sample_image(
        self,
        adapter: UNetAdapter | None,
        positive: Text,
        negative: Text,
        how: Sampling,
        tick: Callable[[], None],
        words: Prompt = None,
    ) -> Tensor:
        """Sample a picture, [h, w, 3] in [0, 1], as the host would. Not while `denoising`."""

    def free_memory(self, keep_encoders: bool = False) -> int:
        """Unload the encoders, and return the bytes that training can have. May replace `unet`.

        They cannot be used again, unless `keep_encoders` is set.
        """

    def denoising(self, whole: bool, prompt: str | None = None) -> AbstractContextManager[None]:
        """Ready the UNet's weights for training. Only if `whole` may they move to the device.

        With a `prompt`, the frozen SBAs that it leaves shut are left out.
        """

    def embed_time(self, timesteps: Tensor) -> Tensor:
        """[b] -> t_emb [b, t_dim], on the timesteps' device. The UNet need not be loaded."""

    def predict(
        self,
        noisy: Tensor,
        timesteps: Tensor,
        context: Tensor,
        pooled: Tensor,
        sizes: Tensor,
        opened: Tensor | None = None,
    ) -> Tensor:
        """Call the UNet once, on tensors that are already on `device`. `sizes` is [b, 6]."""
