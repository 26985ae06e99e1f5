"""The training loop."""

from collections.abc import Generator, Iterator, Sequence
from itertools import islice
from random import Random

import torch
from torch import Tensor

from ..adapter.stacked import UNetAdapter
from ..errors import SBAError
from ..optim.recipe import make_optimizer, rate_factor
from ..settings import TrainSettings
from .backbone import Backbone
from .cache import Cache, Sample, batches

_VALIDATION_TIMESTEPS = 8


def sample_losses(
    backbone: Backbone, batch: Sequence[Sample], t: Tensor, generator: torch.Generator
) -> Tensor:
    """Each sample's mean squared error at its timestep. Noise is drawn on the CPU."""
    x0 = torch.stack([sample.latent for sample in batch])
    noise = torch.randn(x0.shape, generator=generator)
    noisy, target = backbone.schedule.noisy_and_target(x0, noise, t)
    device, dtype = backbone.device, backbone.dtype
    predicted = backbone.predict(
        noisy.to(device, dtype),
        t.to(device),
        torch.stack([sample.text.context for sample in batch]).to(device),
        torch.stack([sample.text.pooled for sample in batch]).to(device),
        torch.stack([sample.sizes for sample in batch]).to(device),
    )
    return (predicted.float() - target.to(device)).square().mean((1, 2, 3))


@torch.no_grad()
def validation_losses(backbone: Backbone, samples: Sequence[Sample]) -> Iterator[float]:
    """Each sample's loss at evenly spread timesteps, with the same noise every time."""
    generator = torch.Generator().manual_seed(0)
    spacing = len(backbone.schedule) // _VALIDATION_TIMESTEPS
    timesteps = torch.arange(spacing // 2, len(backbone.schedule), spacing)[:, None]
    for sample in samples:
        losses = [sample_losses(backbone, [sample], t, generator) for t in timesteps]
        yield torch.cat(losses).mean().item()


@torch.no_grad()
def mean_gate_input(backbone: Backbone, cache: Cache) -> Tensor:
    timesteps = torch.arange(len(backbone.schedule), device=backbone.device)
    pooled = torch.stack([sample.text.pooled for sample in cache.samples])
    return torch.cat([backbone.embed_time(timesteps).float().mean(0).cpu(), pooled.float().mean(0)])


def steps(
    backbone: Backbone, adapter: UNetAdapter, cache: Cache, settings: TrainSettings
) -> Generator[float, None, None]:
    """Train the attached adapter, yielding each step's loss.

    A step is all or nothing, even when fused: every stack is read before the UNet's first block
    runs, so backward reaches it only after the last block that could be cancelled or fail.
    """
    scaler = torch.amp.GradScaler(backbone.device.type, enabled=backbone.dtype == torch.float16)
    fused = settings.accumulation == 1 and not scaler.is_enabled()
    optimizer = make_optimizer([adapter], settings, fused)
    rates = [group["lr"] for group in optimizer.param_groups]
    stream = batches(cache, settings.batch_size, settings.caption_dropout, Random(settings.seed))
    generator = torch.Generator().manual_seed(settings.seed)

    def attempt(step: int) -> float | None:
        """The step's loss, or None where fp16 gradients overflowed and nothing was updated."""
        parts = list(islice(stream, settings.accumulation))
        count, total = sum(map(len, parts)), 0.0
        for batch in parts:
            t = torch.randint(len(backbone.schedule), (len(batch),), generator=generator)
            loss = sample_losses(backbone, batch, t, generator).sum() / count
            if not loss.isfinite() or scaler.get_scale() < 1:
                raise _diverged(step)
            scaler.scale(loss).backward()
            total += loss.item()
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return total if scaler.get_scale() >= scale else None

    for done in range(settings.steps):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * rate_factor(done, settings)
        while (loss := attempt(done + 1)) is None:
            pass
        yield loss
    if not adapter.is_finite():
        raise _diverged(settings.steps)


def _diverged(step: int) -> SBAError:
    return SBAError(
        f"The loss or its gradient is no longer a number at step {step}. "
        "Lower the learning rate, or load the model in bf16 instead of fp16."
    )
