"""A loss at fixed noise and timesteps, which unlike the training loss can be read as a curve."""

import math
import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..data.dataset import Dataset
from ..data.duplicates import duplicates
from ..model.backbone import Backbone
from ..model.loss import batch_of, draw_noise, noised, sample_losses
from ..progress import Heartbeat, Listener, ignore
from ..settings import TrainSettings
from .distributed import SINGLE_PROCESS, ProcessGroup
from .samples import Item

_SPARE_FROM, _ONE_IN, _MOST_HELD = 40, 20, 8
_CALLS_PER_BATCH = 0.04  # a forward pass costs under half of what training a batch does
_POINTS = 6  # on the curve, before any point is given more than its least
_LEAST_CALLS, _MOST_CALLS, _MOST_TIMESTEPS = 4, 32, 8


def hold_out(dataset: Dataset) -> tuple[Dataset, Dataset | None]:
    """Split a dataset into the pictures to train on and the few that can be spared, if any.

    None is taken from a small subfolder, which may be a subject of its own, or has a duplicate,
    which would be trained in its place.
    """
    if len(dataset.examples) < _SPARE_FROM:
        return dataset, None
    copied = {name for group in duplicates(dataset.everything) for name in group}
    single = [example for example in dataset.examples if example.name not in copied]
    sizes = Counter(posixpath.dirname(example.name) for example in single)
    spare = [e for e in single if sizes[posixpath.dirname(e.name)] >= _ONE_IN]
    if len(spare) < _SPARE_FROM:
        return dataset, None
    spare.sort(key=lambda example: example.picture.digest)
    held = spare[: min(_MOST_HELD, len(spare) // _ONE_IN)]
    names = {example.name for example in held}
    kept = tuple(example for example in dataset.examples if example.name not in names)
    return replace(dataset, examples=kept), replace(dataset, examples=tuple(held))


class Validator:
    """Measures the validation loss, for under 2% of the run's cost unless the run is short."""

    def __init__(
        self,
        backbone: Backbone,
        items: Sequence[Item],
        settings: TrainSettings,
        batch_size: int = 1,
        use_all: bool = True,
    ) -> None:
        """`batch_size` is what the run's batches really hold, on average."""
        affordable = int(_CALLS_PER_BATCH * settings.steps * settings.accumulation)
        wanted = min(max(affordable // _POINTS, _LEAST_CALLS), _MOST_CALLS)
        self._items = items if use_all else items[:: math.ceil(len(items) / wanted)]
        self._backbone, size = backbone, min(batch_size, _MOST_TIMESTEPS)
        each = max(1, min(wanted // len(self._items), _MOST_TIMESTEPS // size))
        calls = each * len(self._items)
        self.interval = math.ceil(settings.steps / max(1, affordable // calls - 1))

        # Evenly spread over the range as a whole, and for each picture.
        span = backbone.schedule.between(settings.min_timestep, settings.max_timestep)
        spread = span.start + (torch.arange(calls * size) + 0.5) * len(span) / (calls * size)
        self._timesteps = spread.long().view(each, size, -1).permute(2, 0, 1)

    @torch.no_grad()
    def try_largest(self) -> None:
        """Make the call that needs the most memory, and drop its result."""
        item = max(self._items, key=lambda item: (math.prod(item.shape), item.captions[0].tokens))
        t = self._timesteps[0, 0]
        batch = noised(self._backbone, [item.read()] * len(t), t, torch.Generator())
        sample_losses(self._backbone, batch)

    @torch.no_grad()
    def loss(self, listener: Listener = ignore, group: ProcessGroup = SINGLE_PROCESS) -> float:
        generator, dealt = torch.Generator().manual_seed(0), 0
        total = torch.zeros((), device=self._backbone.device)
        for item, timesteps in zip(self._items, self._timesteps, strict=True):
            sample = item.read()
            for t in timesteps:
                noise = draw_noise(len(t), item.shape, generator)
                share, dealt = group.share(dealt), dealt + len(t)
                if samples := ([sample] * len(t))[share]:
                    batch = batch_of(self._backbone, samples, t[share], noise[share])
                    total += sample_losses(self._backbone, batch).sum()
                listener(Heartbeat())
        group.all_reduce(total)
        return total.item() / dealt
