"""A run's length in epochs."""

from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest
from support import read

from sba_core import SBAError
from sba_core.settings import TrainSettings
from sba_core.training.batches import batches
from sba_core.training.job import with_steps
from sba_core.training.samples import Caption, Encoded, Item


def items_of(examples):
    return [Item(e.framing.bucket, [], [], [Caption(77, None)], None, e.repeats) for e in examples]


@pytest.mark.parametrize("size", [1, 2, 4, 50])
@pytest.mark.parametrize("others", [0, 1])
def test_each_picture_is_drawn_once_an_epoch_for_each_repeat(folder, size, others):
    first, *rest = (dataset := read(folder)).examples
    examples = [replace(first, repeats=3), *rest]
    dataset = replace(dataset, examples=examples, regularisation=rest[:others])
    settings = with_steps(TrainSettings(batch_size=size, caption_dropout=0.0), dataset, epochs=3)
    data = Encoded(items_of(examples), None, items_of(dataset.regularisation))
    run = islice(batches(data, settings), settings.steps)
    drawn = Counter(id(draw.item) for batch in run for draw in batch)
    assert [drawn[id(item)] for item in data.items] == [9, 3, 3, 3, 3]
    assert drawn.total() == 21 * (1 + others)


def test_accumulation_encoded_samples_and_too_many_epochs(folder, data):
    assert with_steps(TrainSettings(accumulation=4), read(folder), epochs=3).steps == 4
    assert with_steps(TrainSettings(batch_size=3), data, epochs=5).steps == 10
    with pytest.raises(SBAError, match="300,000 epochs are 1,500,000 steps"):
        with_steps(TrainSettings(), read(folder), epochs=300_000)


def test_a_run_in_epochs_is_the_run_of_as_many_steps(run, stop):
    stop(3, steps=6)
    result = run(steps=0, epochs=2)
    assert "Resuming from step 3" in result.notes and len(result.losses) == 6
    run(steps=6, reused=True)
