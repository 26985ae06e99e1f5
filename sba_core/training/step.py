"""One training step, queued on the device without waiting for it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapter.stacked import UNetAdapter
from ..optim.recipe import make_optimizer
from ..settings import TrainSettings
from .backbone import Backbone
from .samples import Sample
from .team import SOLO, Team

Backward = Callable[..., Tensor]  # `backward`, bound to its backbone


class Batch(NamedTuple):
    noisy: Tensor
    timesteps: Tensor
    context: Tensor
    pooled: Tensor
    sizes: Tensor
    target: Tensor
    weights: Tensor  # of each latent pixel's error, [b, 1, h, w]


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the card."""
    cuda = device.type == "cuda" and tensor.is_cpu
    return (tensor.pin_memory() if cuda else tensor).to(device, non_blocking=cuda)


def draw_noise(
    count: int, shape: Sequence[int], generator: torch.Generator, offset: float = 0.0
) -> Tensor:
    """For latents of that height and width. On the CPU, so that every device gets the same."""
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
    """The samples at timesteps `t`, on the device."""
    x0 = torch.stack([sample.latent for sample in samples])
    noisy, target = backbone.schedule.noisy_and_target(x0, noise, t)
    context, pooled, sizes = map(
        torch.stack, zip(*((*s.text, s.sizes) for s in samples), strict=True)
    )
    weights = torch.stack([torch.ones(1, *x0.shape[2:]) * sample.weight for sample in samples])
    if min_snr:
        weights *= backbone.schedule.min_snr_weights(t, min_snr).view(-1, 1, 1, 1)
    parts = noisy.to(backbone.dtype), t.contiguous(), context, pooled, sizes, target, weights
    return Batch(*(_sent(part, backbone.device) for part in parts))


def sample_losses(backbone: Backbone, batch: Batch) -> Tensor:
    """Each sample's mean squared error, weighted by its mask."""
    *inputs, target, weights = batch
    return (weights * (backbone.predict(*inputs).float() - target).square()).mean((1, 2, 3))


def backward(backbone: Backbone, weight: Tensor, *batch: Tensor) -> Tensor:
    """Add `weight` times the gradient of the batch's summed loss, and return that loss."""
    loss = sample_losses(backbone, Batch(*batch)).sum()
    loss.backward(weight)
    return loss.detach()


class Step:
    """All or nothing: the device itself skips the update if any gradient is not a number."""

    def __init__(
        self,
        backbone: Backbone,
        adapter: UNetAdapter,
        settings: TrainSettings,
        backward: Backward,
        team: Team = SOLO,
    ) -> None:
        self._device, self._adapter, self._backward = backbone.device, adapter, backward
        self._keep_gradients, self._team = settings.cuda_graphs, team
        self.changing = False  # set as an update begins, for the caller to clear once it has ended
        self.optimizer = make_optimizer([adapter], settings)
        self.scaler = torch.amp.GradScaler(
            self._device.type, enabled=backbone.dtype == torch.float16
        )

    def _gradients(self) -> list[Tensor]:
        gradients = []
        for p in self._adapter.parameters():
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad
            gradients.append(p.grad)
        return gradients

    def reserve_state(self) -> None:
        """Make the optimizer allocate what it will hold during every step but the first."""
        for gradient in self._gradients():
            gradient.zero_()
        self.optimizer.step()

    def __call__(self, batches: Sequence[Batch], samples: int = 0) -> Tensor:
        """Two numbers, still on the device: the mean loss, and 1 if the update was skipped.

        `samples` counts the whole team's. A process may have no batch at all.
        """
        self._adapter.zero_grad(set_to_none=not self._keep_gradients)
        share = 1 / (samples or sum(len(batch.target) for batch in batches))
        weight = self.scaler.scale(torch.full((), share, device=self._device))
        loss = torch.zeros((), device=self._device)
        for batch in batches:
            loss.add_(self._backward(weight, *batch), alpha=share)
        self._team.add_up(loss, *(gradients := self._gradients()))

        self.scaler.unscale_(self.optimizer)
        sums = [gradient.sum() for gradient in gradients]
        skipped = torch.stack([loss, *sums]).sum().isfinite().logical_not().float()
        self.changing = True
        self.optimizer.found_inf = skipped  # type: ignore[attr-defined]
        if not (self._device.type == "mps" and skipped):  # where AdamW can overlook found_inf
            self.optimizer.step()
        self.scaler.update()
        return torch.stack([loss, skipped])
