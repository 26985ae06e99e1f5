"""Which pictures train when, with which caption. Nothing is read from the disk here."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

from ..settings import TrainSettings
from .footprint import Shape
from .samples import Caption, Encoded, Item, Sample


class Draw(NamedTuple):
    item: Item
    caption: Caption
    mirrored: bool = False
    weight: float = 1.0

    def read(self) -> Sample:
        sample = self.item.read(self.caption, self.mirrored)
        return replace(sample, weight=sample.weight * self.weight)


def _buckets(items: Sequence[Item]) -> Iterable[list[Item]]:
    """Each holds an item as often as it repeats."""
    buckets: dict[tuple[int, int], list[Item]] = defaultdict(list)
    for item in items:
        buckets[item.shape] += [item] * item.repeats
    return buckets.values()


def _epochs(
    data: Encoded, items: Sequence[Item], settings: TrainSettings, weight: float, rng: Random
) -> Iterator[list[Draw]]:
    """Each holds every item: a bucket's last batch is as small as it has to be."""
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
    """Endless. Regularisation pictures come in between, as many as there are of the others."""
    rng, owed = Random(settings.seed), 0
    others = _epochs(data, data.regularisation, settings, settings.regularisation_weight, rng)
    for batch in _epochs(data, data.items, settings, 1.0, rng):
        yield batch
        owed += len(batch)
        while data.regularisation and owed > 0:
            yield (other := next(others))
            owed -= len(other)


def mean_batch_size(data: Encoded, size: int) -> int:
    """Rounded down. Small buckets make it less than `size`."""
    counts = [len(bucket) for bucket in _buckets(data.items)]
    return sum(counts) // sum(-(-count // size) for count in counts)


def by_length(draws: Iterable[Draw]) -> Iterable[list[Draw]]:
    """The parts that can share a UNet call. Padding a caption would change what it means."""
    parts = defaultdict(list)
    for draw in draws:
        parts[draw.caption.tokens].append(draw)
    return parts.values()


def possible_calls(data: Encoded, size: int, processes: int = 1) -> tuple[dict[Shape, Draw], bool]:
    """Every shape of UNet call, with a sample to fill it, and whether a batch may be split."""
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
