"""What the training loop needs from a host."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapter.stacked import UNetAdapter
from ..adapter.unet import UNetView
from .identity import Identity
from .objective import NoiseSchedule


class Text(NamedTuple):
    context: Tensor  # [77 * chunks, width]
    pooled: Tensor  # [c_dim]


class Sampling(NamedTuple):
    """With Euler's method, on evenly spaced timesteps."""

    size: tuple[int, int]  # width, height
    seed: int
    steps: int
    cfg: float

    @property
    def calls(self) -> int:
        """Of the UNet. Without guidance, the negative prompt needs none."""
        return self.steps * (1 + (self.cfg != 1))


def time_mlp(sinusoids: Tensor, weights: Mapping[str, Tensor], first: str, second: str) -> Tensor:
    """SDXL's time embedding, by the two named layers of a state dict that may be anywhere."""

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"].to(x), weights[f"{name}.bias"].to(x))

    return linear(second, F.silu(linear(first, sinusoids)))


class Backbone(Protocol):
    """A model in phases: encode the pictures, encode the captions, make room, denoise."""

    name: str  # for the adapter's metadata; empty when unknown
    unet: UNetView
    schedule: NoiseSchedule
    device: torch.device
    dtype: torch.dtype  # of the UNet's activations

    @property
    def unet_identity(self) -> Identity:
        """Changes with the weights, and with the LoRAs and SBAs on them."""

    @property
    def vae_identity(self) -> Identity:
        """Changes whenever `encode_image` would give other latents."""

    @property
    def clip_identity(self) -> Identity:
        """Changes whenever `encode_text` would give another text."""

    def encode_image(self, pixels: Tensor) -> Tensor:
        """[h, w, 3] in [0, 1] -> the scaled latent [4, h / 8, w / 8], computed in fp32."""

    def tokens(self, caption: str) -> list[int]:
        """The ids of its words, without the marks for the start, the end and padding."""

    def encode_text(self, caption: str) -> Text:
        """The caption as literal text, in chunks of 75 tokens."""

    def encode_prompt(self, prompt: str) -> Text:
        """As the host reads a prompt when it samples."""

    def paint(
        self,
        adapter: UNetAdapter | None,
        positive: Text,
        negative: Text,
        how: Sampling,
        tick: Callable[[], None],
    ) -> Tensor:
        """A picture, [h, w, 3] in [0, 1], as the host would sample it. Not while `denoising`."""

    def make_room(self) -> int:
        """Unload the encoders, and return the device's free bytes. `unet` may be replaced."""

    def denoising(self, whole: bool) -> AbstractContextManager[None]:
        """Ready the UNet's weights for training. Only if `whole` may they move to the device."""

    def embed_time(self, timesteps: Tensor) -> Tensor:
        """[b] -> t_emb [b, t_dim], on the timesteps' device. The UNet need not be loaded."""

    def predict(
        self, noisy: Tensor, timesteps: Tensor, context: Tensor, pooled: Tensor, sizes: Tensor
    ) -> Tensor:
        """One UNet call, on tensors that are already on `device`. `sizes` is [b, 6]."""
