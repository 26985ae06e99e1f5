"""A dataset's latents and text, encoded once, and the batches drawn from them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

import numpy as np
import torch
from torch import Tensor

from ..data.folder import Example
from ..errors import SBAError
from ..progress import Listener, Progress, ignore
from .backbone import Backbone, Text


@dataclass(frozen=True)
class Sample:
    latent: Tensor
    text: Text
    sizes: Tensor  # SDXL's size conditioning, [6]

    def with_text(self, text: Text) -> "Sample":
        """Swap in a one-chunk text, repeated to this one's length: attention cannot tell."""
        context = text.context.repeat(len(self.text.context) // len(text.context), 1)
        return replace(self, text=Text(context, text.pooled))


@dataclass(frozen=True)
class Cache:
    samples: list[Sample]
    empty_text: Text


@torch.no_grad()
def encode(backbone: Backbone, examples: Sequence[Example], listener: Listener = ignore) -> Cache:
    """All pictures, then all captions, so that one encoder at a time needs the device."""
    latents = []
    for example in examples:
        latent = backbone.encode_image(torch.from_numpy(np.array(example.crop())) / 255)
        if not latent.isfinite().all():
            raise SBAError(f"The VAE gave NaN for {example.path.name}. Use another SDXL VAE.")
        latents.append(latent.to("cpu", torch.float32))
        listener(Progress("Encoding pictures", len(latents), len(examples)))

    texts: dict[str, Text] = {}
    distinct = dict.fromkeys(["", *(example.caption for example in examples)])
    for caption in distinct:
        text = backbone.encode_text(caption)
        if len(text.pooled) != backbone.unet.c_dim:
            raise SBAError("The text encoder is not this model's. Use the model's own CLIP.")
        if not all(part.isfinite().all() for part in text):
            raise SBAError(f"The text encoder gave NaN for {caption!r}. Use another SDXL CLIP.")
        texts[caption] = Text(*(part.to("cpu", backbone.dtype) for part in text))
        listener(Progress("Encoding captions", len(texts), len(distinct)))

    samples = [
        Sample(latent, texts[example.caption], torch.tensor(example.framing.size_conditioning))
        for latent, example in zip(latents, examples, strict=True)
    ]
    return Cache(samples, texts[""])


def _alike(cache: Cache) -> list[list[Sample]]:
    """The samples that can share a batch."""
    groups = defaultdict(list)
    for sample in cache.samples:
        groups[sample.latent.shape, sample.text.context.shape].append(sample)
    return list(groups.values())


def one_batch_of_each_shape(cache: Cache, size: int) -> list[list[Sample]]:
    """A group gives full batches, and one of what is left over."""
    return [
        samples[:count]
        for samples in _alike(cache)
        for count in {min(size, len(samples)), len(samples) % size} - {0}
    ]


def batches(cache: Cache, size: int, caption_dropout: float, rng: Random) -> Iterator[list[Sample]]:
    """Endless epochs that each hold every sample once. A batch's samples share their shapes."""
    alike = _alike(cache)
    while True:
        epoch = []
        for samples in alike:
            rng.shuffle(samples)
            epoch += [samples[start : start + size] for start in range(0, len(samples), size)]
        rng.shuffle(epoch)
        for batch in epoch:
            yield [
                sample.with_text(cache.empty_text) if rng.random() < caption_dropout else sample
                for sample in batch
            ]
