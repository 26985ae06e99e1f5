"""Which pictures train when, with which caption. Nothing is read from the disk here."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

from ..data.dataset import Dataset, Example
from ..memory.footprint import Shape
from ..model.backbone import Backbone
from ..model.loss import Sample
from ..model.prompts import CHUNK
from ..settings import TrainSettings
from .samples import Caption, Encoded, Item, TrainingData


class Draw(NamedTuple):
    item: Item
    caption: Caption
    mirrored: bool = False
    weight: float = 1.0

    def read(self) -> Sample:
        sample = self.item.read(self.caption, self.mirrored)
        return replace(sample, weight=sample.weight * self.weight)


def _buckets(items: Sequence[Item]) -> Iterable[list[Item]]:
    """Group the items by shape. Each bucket holds an item as often as it repeats."""
    buckets: dict[tuple[int, int], list[Item]] = defaultdict(list)
    for item in items:
        buckets[item.shape] += [item] * item.repeats
    return buckets.values()


def _epochs(
    data: Encoded, items: Sequence[Item], settings: TrainSettings, weight: float, rng: Random
) -> Iterator[list[Draw]]:
    """Yield batches, each epoch with every item: a bucket's last is as small as it has to be."""
    buckets, size, seen = _buckets(items), settings.batch_size, Counter[int]()

    def draw(item: Item) -> Draw:
        caption = item.captions[seen[id(item)] % len(item.captions)]
        seen[id(item)] += 1
        if rng.random() < settings.caption_dropout:
            caption = data.no_caption(caption.tokens)
        return Draw(item, caption, len(item.latents) > 1 and rng.random() < 0.5, weight)

    while True:
        epoch = []
        for bucket in buckets:
            rng.shuffle(bucket)
            # Captions of one length stay together, so that few batches have to be split.
            draws = [each for part in by_length(map(draw, bucket)) for each in part]
            epoch += [draws[start : start + size] for start in range(0, len(draws), size)]
        rng.shuffle(epoch)
        yield from epoch


def batches(data: Encoded, settings: TrainSettings) -> Iterator[list[Draw]]:
    """Yield endless batches, with as many regularisation pictures in between as of the others."""
    rng, owed, weight = Random(settings.seed), 0, settings.regularisation_weight
    others = _epochs(data, data.regularisation, settings, weight=weight, rng=rng)
    for batch in _epochs(data, data.items, settings, weight=1.0, rng=rng):
        yield batch
        owed += len(batch)
        while data.regularisation and owed > 0:
            yield (other := next(others))
            owed -= len(other)


def _epoch_size(examples: Iterable[Example], size: int) -> tuple[int, int]:
    """Count the pictures and the batches of one epoch."""
    counts = Counter[tuple[int, int]]()
    for example in examples:
        counts[example.framing.bucket] += example.repeats
    return counts.total(), sum(math.ceil(count / size) for count in counts.values())


def batches_in_epochs(dataset: TrainingData, size: int, epochs: int) -> int:
    """Count what `batches` yields in that many epochs, without encoding anything.

    Regularisation pictures are counted at their mean batch size.
    """
    if not isinstance(dataset, Dataset):
        counts = Counter(sample.latent.shape for sample in dataset)
        return epochs * sum(math.ceil(count / size) for count in counts.values())
    pictures, own = _epoch_size(dataset.examples, size)
    if not dataset.regularisation:
        return epochs * own
    other_pictures, others = _epoch_size(dataset.regularisation, size)
    return epochs * own + math.ceil(epochs * pictures * others / other_pictures)


def mean_batch_size(data: Encoded, size: int) -> int:
    """Return the mean batch size, rounded down. Small buckets make it less than `size`."""
    counts = [len(bucket) for bucket in _buckets(data.items)]
    return sum(counts) // sum(-(-count // size) for count in counts)


def by_length(draws: Iterable[Draw]) -> Iterable[list[Draw]]:
    """Split into parts that can share a UNet call. Padding would change a caption's meaning."""
    parts = defaultdict(list)
    for draw in draws:
        parts[draw.caption.tokens].append(draw)
    return parts.values()


def possible_calls(data: Encoded, size: int, processes: int = 1) -> tuple[dict[Shape, Draw], bool]:
    """Return each shape of UNet call with a sample to fill it, and whether a batch may split."""
    shapes, split = {}, False
    for bucket in (*_buckets(data.items), *_buckets(data.regularisation)):
        having = defaultdict(list)
        for item in bucket:
            for tokens, caption in {c.tokens: c for c in item.captions}.items():
                having[tokens].append(Draw(item, caption))
        split |= len(having) > 1 and min(size, len(bucket)) > 1
        for tokens, draws in having.items():
            most = min(size, len(draws))
            counts = range(1, most + 1) if len(having) > 1 else {most, len(draws) % size}
            counts = {(n + up) // processes for n in counts for up in (0, processes - 1)} - {0}
            shapes.update({Shape(count, *bucket[0].shape, tokens): draws[0] for count in counts})
    return shapes, split


def certain_shapes(
    backbone: Backbone, dataset: TrainingData, size: int, processes: int
) -> list[Shape]:
    """Return shapes that the run's UNet calls are sure to reach, without encoding anything."""
    counts = Counter[tuple[int, int, int]]()
    if isinstance(dataset, Dataset):
        for examples in (dataset.examples, dataset.regularisation):
            seen, own = Counter[tuple[int, int]](), Counter[tuple[int, int, int]]()
            for example in examples:
                width, height = bucket = example.framing.bucket
                seen[bucket] += 1
                if seen[bucket] <= 2 * size:  # enough to fill a batch, and quick to tokenise
                    chunks = max(1, -(-len(backbone.tokens(example.caption)) // (CHUNK - 2)))
                    own[height // 8, width // 8, chunks * CHUNK] += example.repeats
            counts |= own
    else:
        counts.update((s.latent.shape[1], s.latent.shape[2], len(s.text.context)) for s in dataset)
    return [Shape(-(-min(size, count) // processes), *shape) for shape, count in counts.items()]
