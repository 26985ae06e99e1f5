"""An encoded dataset. Its tensors are read one sample at a time, so they need not be in RAM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapter.lock import Prompt
from ..data.dataset import Dataset
from ..model.backbone import Text
from ..model.loss import Sample

TrainingData = Dataset | Sequence[Sample]  # pictures to encode, or what a host has encoded


def commonest_size(dataset: TrainingData) -> tuple[int, int]:
    """Return the width and height, in pixels, that most pictures train at."""
    if isinstance(dataset, Dataset):
        return mode(example.framing.bucket for example in dataset.examples)
    return mode((8 * sample.latent.shape[2], 8 * sample.latent.shape[1]) for sample in dataset)


class Caption(NamedTuple):
    tokens: int
    read: Callable[[], Text]
    words: Prompt = None


@dataclass(frozen=True)
class Item:
    """One picture, in each form that it trains in."""

    shape: tuple[int, int]  # the latent's height and width
    sizes: Sequence[float]
    latents: Sequence[Callable[[], Tensor]]  # as it is, and perhaps mirrored
    captions: Sequence[Caption]
    mask: Callable[[], Tensor] | None = None
    repeats: int = 1

    @classmethod
    def holding(cls, sample: Sample) -> "Item":
        _, height, width = sample.latent.shape
        caption = Caption(len(sample.text.context), lambda: sample.text, sample.words)
        return cls((height, width), sample.sizes.tolist(), [lambda: sample.latent], [caption])

    def read(self, caption: Caption | None = None, mirrored: bool = False) -> Sample:
        mask = self.mask() if self.mask else None
        weight = 1.0 if mask is None else mask.flip(-1) if mirrored else mask
        caption, sizes = caption or self.captions[0], torch.tensor(self.sizes)
        return Sample(self.latents[mirrored](), caption.read(), sizes, weight, words=caption.words)


@dataclass(frozen=True)
class Encoded:
    items: Sequence[Item]
    empty_text: Text
    regularisation: Sequence[Item] = ()
    left_out: Sequence[str] = ()  # a sentence for each picture that could no longer be read

    @classmethod
    def holding(cls, samples: Sequence[Sample], empty_text: Text) -> "Encoded":
        return cls(list(map(Item.holding, samples)), empty_text)

    def no_caption(self, tokens: int) -> Caption:
        """Return the empty prompt, repeated to a caption's length: attention cannot tell."""
        context, pooled = self.empty_text

        def read() -> Text:
            return Text(context[torch.arange(tokens) % len(context)], pooled)

        return Caption(tokens, read, words=())
