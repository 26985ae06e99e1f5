"""Sizes, crops, and the order of an epoch."""

import math
from collections import Counter
from itertools import islice, product
from random import Random

import pytest
import torch

from sba_core.data.buckets import Framing, choose_bucket
from sba_core.memory.footprint import Shape
from sba_core.model.backbone import Text
from sba_core.settings import TrainSettings
from sba_core.training.batches import batches, by_length, possible_calls
from sba_core.training.samples import Caption, Encoded, Item


@pytest.mark.parametrize(
    ("original", "resolution", "bucket"),
    [
        ((3000, 3000), 1024, (1024, 1024)),
        ((6000, 4000), 1024, (1216, 832)),
        ((1080, 1920), 1024, (768, 1344)),
        ((512, 768), 1024, (512, 768)),
        ((160, 160), 1024, (128, 128)),
        ((64, 4000), 64, (64, 64)),
    ],
)
def test_buckets(original, resolution, bucket):
    assert choose_bucket(original, resolution) == bucket


def test_no_bucket_of_nearly_full_area_crops_less():
    rng, sides = Random(0), range(64, 2049, 64)
    rivals = [size for size in product(sides, sides) if 0.92 < math.prod(size) / 1024**2 <= 1]
    for _ in range(300):
        original = rng.randint(1100, 4000), rng.randint(1100, 4000)
        w, h = bucket = choose_bucket(original, 1024)
        assert w % 64 == h % 64 == 0
        assert 0.85 * 1024**2 < w * h <= 1024**2
        least = min(Framing(original, rival).lost for rival in rivals)
        assert Framing(original, bucket).lost <= least + 1e-9 < 0.1


def test_size_conditioning_is_the_pictures_own_size_and_crop():
    assert Framing((400, 200), (128, 128)).size_conditioning == (200, 400, 0, 64, 128, 128)
    assert Framing((100, 300), (64, 128)).size_conditioning == (300, 100, 32, 0, 128, 64)


def random_items(rng, count):
    return [
        Item(
            rng.choice([(8, 8), (8, 16), (16, 8)]),
            (),
            [None] * 2,
            [Caption(rng.choice([77, 77, 154, 231]), None) for _ in range(rng.randint(1, 3))],
            repeats=rng.choice([1, 1, 3]),
        )
        for _ in range(count)
    ]


@pytest.mark.parametrize("seed", range(30))
def test_each_epoch_holds_every_picture_by_its_repeats_in_calls_that_were_planned_for(seed):
    rng = Random(seed)
    items, size = random_items(rng, rng.randint(1, 25)), rng.choice([1, 2, 3, 4, 7, 64])
    data = Encoded(items, Text(None, None))
    stream = batches(data, TrainSettings(batch_size=size, seed=seed))
    shapes, may_split = possible_calls(data, size)
    for _ in range(4):
        seen = Counter()
        while seen.total() < sum(item.repeats for item in items):
            batch = next(stream)
            assert 0 < len(batch) <= size
            seen.update(id(draw.item) for draw in batch)
            for call in by_length(batch):
                (shape,) = {draw.item.shape for draw in call}
                assert Shape(len(call), *shape, call[0].caption.tokens) in shapes
                assert may_split or len(call) == len(batch)
        assert seen == {id(item): item.repeats for item in items}


def test_regularisation_pictures_take_half_the_draws_and_all_get_their_turn():
    own, others = random_items(Random(0), 3), random_items(Random(1), 40)
    settings = TrainSettings(batch_size=2, regularisation_weight=0.25)
    stream = batches(Encoded(own, Text(None, None), others), settings)
    draws = [draw for batch in islice(stream, 200) for draw in batch]
    weights = Counter(draw.weight for draw in draws)
    assert abs(weights[1.0] - weights[0.25]) <= 2
    assert {id(draw.item) for draw in draws if draw.weight == 0.25} == set(map(id, others))
    assert 0.4 < sum(draw.mirrored for draw in draws) / len(draws) < 0.6


def test_caption_dropout_gives_the_empty_prompt_at_its_rate():
    empty, own = (Text(torch.randn(n, 4), torch.randn(4)) for n in (77, 154))
    data = Encoded([Item((8, 8), (), [None], [Caption(154, lambda: own)])], empty)
    stream = batches(data, TrainSettings(caption_dropout=0.25))
    texts = [draw.caption.read() for (draw,) in islice(stream, 400)]
    dropped = [text for text in texts if text is not own]
    assert 75 < len(dropped) < 125
    assert torch.equal(dropped[0].context, empty.context.repeat(2, 1))
    assert dropped[0].pooled is empty.pooled
