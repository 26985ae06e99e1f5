"""The training loop."""

import math
from collections.abc import Generator, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from ..adapter.stacked import UNetAdapter
from ..errors import SBAError
from ..optim.recipe import rate_factor
from ..settings import TrainSettings
from .backbone import Backbone
from .order import Draw, batches, by_length
from .samples import Encoded, Item
from .step import Backward, Batch, Step, noised, sample_losses

_VALIDATION_TIMESTEPS = 8
_CENTRING_CAPTIONS = 256


@torch.no_grad()
def validation_losses(backbone: Backbone, items: Sequence[Item]) -> Iterator[float]:
    """Each sample's loss at evenly spread timesteps, with the same noise every time."""
    generator = torch.Generator().manual_seed(0)
    spacing = len(backbone.schedule) // _VALIDATION_TIMESTEPS
    timesteps = torch.arange(spacing // 2, len(backbone.schedule), spacing)[:, None]
    for sample in map(Item.read, items):
        each = (noised(backbone, [sample], t, generator) for t in timesteps)
        yield torch.cat([sample_losses(backbone, batch) for batch in each]).mean().item()


@torch.no_grad()
def mean_gate_input(backbone: Backbone, data: Encoded) -> Tensor:
    timesteps = torch.arange(len(backbone.schedule), device=backbone.device)
    spread = data.items[:: math.ceil(len(data.items) / _CENTRING_CAPTIONS)]
    pooled = torch.stack([item.captions[0].read().pooled.clone() for item in spread])
    return torch.cat([backbone.embed_time(timesteps).float().mean(0).cpu(), pooled.float().mean(0)])


def steps(
    backbone: Backbone,
    adapter: UNetAdapter,
    data: Encoded,
    settings: TrainSettings,
    backward: Backward,
) -> Generator[float, None, None]:
    """Train the attached adapter, yielding each step's loss. Only that is read from the device."""
    step = Step(backbone, adapter, settings, backward)
    rates = [group["lr"] for group in step.optimizer.param_groups]
    stream = batches(data, settings)
    generator = torch.Generator().manual_seed(settings.seed)

    def drawn(draws: list[Draw]) -> Batch:
        t = torch.randint(len(backbone.schedule), (len(draws),), generator=generator)
        return noised(backbone, [draw.read() for draw in draws], t, generator)

    done = 0
    while done < settings.steps:
        for group, rate in zip(step.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * rate_factor(done, settings)
        calls = (
            part for batch in islice(stream, settings.accumulation) for part in by_length(batch)
        )
        loss, skipped = step(list(map(drawn, calls))).tolist()
        if not skipped:
            done += 1
            yield loss
        # In fp16 a gradient that overflows has lowered the scale, and the next batch tries again.
        elif not (math.isfinite(loss) and step.scaler.get_scale() > 1):
            raise SBAError(
                f"The loss or its gradient is no longer a number at step {done + 1}. "
                "Lower the learning rate, or load the model in bf16 instead of fp16."
            )
