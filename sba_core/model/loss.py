"""The denoising loss: noising samples into a batch, and the UNet's error on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapter.lock import Prompt
from .backbone import Backbone, Text


@dataclass(frozen=True)
class Sample:
    latent: Tensor
    text: Text
    sizes: Tensor  # SDXL's size conditioning, [6]
    weight: Tensor | float = 1.0  # of the loss; a mask is [h, w]
    words: Prompt = None  # of its caption


class Batch(NamedTuple):
    noisy: Tensor
    timesteps: Tensor
    context: Tensor
    pooled: Tensor
    sizes: Tensor
    opened: Tensor  # which of the backbone's locks each sample opens, [b, locks]
    target: Tensor
    weights: Tensor  # of each latent pixel's error, [b, 1, h, w]


def _to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting, which needs pinned memory."""
    cuda = device.type == "cuda" and tensor.is_cpu
    return (tensor.pin_memory() if cuda else tensor).to(device, non_blocking=cuda)


def draw_noise(
    count: int, shape: Sequence[int], generator: torch.Generator, offset: float = 0.0
) -> Tensor:
    """Draw noise for latents of that height and width, on the CPU so that all devices agree."""
    noise = torch.randn(count, 4, *shape, generator=generator)
    return noise + offset * torch.randn(count, 4, 1, 1, generator=generator) if offset else noise


def noised(
    backbone: Backbone, samples: Sequence[Sample], t: Tensor, generator: torch.Generator
) -> Batch:
    noise = draw_noise(len(samples), samples[0].latent.shape[1:], generator)
    return batch_of(backbone, samples, t, noise)


def batch_of(
    backbone: Backbone, samples: Sequence[Sample], t: Tensor, noise: Tensor, min_snr: float = 0.0
) -> Batch:
    """Noise the samples to timesteps `t`, and put them on the device as a batch."""
    x0 = torch.stack([sample.latent for sample in samples])
    noisy, target = backbone.schedule.noisy_and_target(x0, noise, t)
    context, pooled, sizes = map(
        torch.stack, zip(*((*s.text, s.sizes) for s in samples), strict=True)
    )
    weights = torch.stack([torch.ones(1, *x0.shape[2:]) * sample.weight for sample in samples])
    if min_snr:
        weights *= backbone.schedule.min_snr_weights(t, min_snr).view(-1, 1, 1, 1)
    opened = torch.tensor([[lock.opens(s.words) for lock in backbone.locks] for s in samples])
    parts = (
        noisy.to(backbone.dtype),
        t.contiguous(),
        context,
        pooled,
        sizes,
        opened,
        target,
        weights,
    )
    return Batch(*(_to_device(part, backbone.device) for part in parts))


def sample_losses(backbone: Backbone, batch: Batch) -> Tensor:
    """Return each sample's mean squared error, weighted by its mask."""
    *inputs, target, weights = batch
    return (weights * (backbone.predict(*inputs).float() - target).square()).mean((1, 2, 3))


def backward(backbone: Backbone, weight: Tensor, *batch: Tensor) -> Tensor:
    """Add `weight` times the gradient of the batch's summed loss, and return that loss."""
    loss = sample_losses(backbone, Batch(*batch)).sum()
    loss.backward(weight)
    return loss.detach()
