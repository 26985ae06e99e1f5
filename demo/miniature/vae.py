"""The miniature's VAE."""

from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from torch import Tensor

from . import world
from .fitting import as_batch, fit

SCALING_FACTOR = 0.13025  # SDXL's, which ComfyUI assumes


@torch.no_grad()
def _start_as_linear_codec(vae: Any) -> None:
    """Begin as a shrink and an enlargement. From the default start the VAE learns no colour."""
    blur = torch.tensor([0.25, 0.5, 0.25])
    pool = torch.tensor([0.5, 0.5, 0.0])
    for name, layer in vae.named_modules():
        if name.endswith(("conv2", "to_out.0")):
            weight = torch.zeros_like(layer.weight)
        elif name.endswith("samplers.0.conv"):
            taps = pool if "down" in name else blur
            weight = torch.eye(layer.out_channels)[..., None, None] * taps.outer(taps)
        elif name.endswith("quant_conv"):
            weight = torch.eye(layer.out_channels)[..., None, None]
        else:
            continue
        layer.weight.copy_(weight)
        layer.bias.zero_()
    # Opposite offsets within each norm group keep GroupNorm from erasing a flat colour.
    for layer in (vae.encoder.conv_in, vae.decoder.conv_in):
        layer.bias.copy_(torch.tensor([1.5, -1.5]).repeat(layer.out_channels // 2))


@torch.no_grad()
def _standardise_latents(vae: Any, pictures: Tensor) -> None:
    """Fold a shift and scale into the 1x1 convolutions: scaled latents get unit variance."""
    latents = vae.encode(pictures).latent_dist.mode()
    mean, scale = latents.mean((0, 2, 3)), 1 / (latents.std() * SCALING_FACTOR)
    vae.quant_conv.weight[:4] *= scale
    vae.quant_conv.bias[:4] = (vae.quant_conv.bias[:4] - mean) * scale
    vae.quant_conv.weight[4:] = 0
    vae.quant_conv.bias[4:] = -20  # the log-variance: this codec is deterministic
    vae.post_quant_conv.bias += vae.post_quant_conv.weight.flatten(1) @ mean
    vae.post_quant_conv.weight /= scale


def train_vae(steps: int, rng: Random) -> Any:
    vae: Any = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(64,) * 4,
        layers_per_block=1,
        sample_size=world.SIZE,
        scaling_factor=SCALING_FACTOR,
    )
    _start_as_linear_codec(vae)

    def loss_at(step: int) -> Tensor:
        # Crops are cheap; whole pictures at the end settle the norms' statistics.
        side, count = (48, 4) if step < 0.88 * steps else (world.SIZE, 2)
        corners = [[rng.randint(0, world.SIZE - side) for _ in "xy"] for _ in range(count)]
        crops = as_batch([world.anything(rng).crop((x, y, x + side, y + side)) for x, y in corners])
        with torch.autocast("cpu", torch.bfloat16):
            latents = vae.encode(crops).latent_dist.mode().float()
            # A little noise teaches the decoder to forgive the UNet's imperfect latents.
            decoded = vae.decode(latents + 0.02 * torch.randn_like(latents)).sample.float()
        tied = F.l1_loss(latents[:, :3], F.avg_pool2d(crops, 8))
        bounded = latents[:, 3].square().mean()
        fidelity = F.l1_loss(decoded, crops) + 2 * F.mse_loss(decoded, crops)
        return fidelity + 0.2 * tied + 0.01 * bounded

    fit(vae, loss_at, steps, lr=1e-3)
    held_out = as_batch([world.anything(rng) for _ in range(64)])
    _standardise_latents(vae, held_out)
    with torch.no_grad():
        error = F.mse_loss(vae(held_out).sample.clamp(-1, 1), held_out)
    print(f"VAE: {10 * torch.log10(4 / error):.1f} dB on held-out pictures")
    return vae
