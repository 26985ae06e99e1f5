"""Losses, gains and leaks, on pictures and prompts that no training sees."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from random import Random

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from demo.miniature import world
from sba_core.adapter.attachment import Attachment
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.model.loss import Batch, Sample, noised, sample_losses

from .concepts import WORDINGS
from .learners import Learned

_DRAWS = 128


def worded(wording: str, caption: str, trigger: str) -> str:
    tags = (" ".join(tag.split()) for tag in wording.replace("*", trigger).split(","))
    return ", ".join(filter(None, tags)).format(caption)


@contextmanager
def using(learned: Learned) -> Iterator[DiffusersBackbone]:
    with ExitStack() as undo:
        if learned.adapter:
            undo.enter_context(Attachment(learned.adapter, learned.backbone.unet))
        yield learned.backbone


@torch.no_grad()
def _loss(backbone: DiffusersBackbone, batch: Batch) -> float:
    return sample_losses(backbone, batch).mean().item()


@torch.no_grad()
def _answer(backbone: DiffusersBackbone, batch: Batch) -> Tensor:
    return backbone.predict(*batch[:5])


class Judge:
    """Every measure takes the same noise each time, at evenly spread timesteps."""

    def __init__(self, base: DiffusersBackbone, held_out: Path, trigger: str) -> None:
        self._base, rng = base, Random(0)
        self.pictures = [
            (Image.open(path).convert("RGB"), path.with_suffix(".txt").read_text("utf-8"))
            for path in sorted(held_out.glob("*.png"))
        ]
        scenes = list(product(world.SHAPES, world.COLOURS, world.BACKGROUNDS))
        plain = [
            (world.plain(s, c, b, rng), f"a {c} {s} on a {b} background")
            for s, c, b in rng.sample(scenes, 16)
        ]
        self._held_out = self._batch(self.pictures, WORDINGS[:1], trigger)
        self._reworded = self._batch(self.pictures, WORDINGS[1:], trigger)
        self._without = self._batch(plain, WORDINGS, "")
        self.base_loss = self.loss(base)
        self._base_reworded = _loss(base, self._reworded)
        self._base_answer = _answer(base, self._without)

    @torch.no_grad()
    def _batch(
        self,
        pictures: Sequence[tuple[Image.Image, str]],
        caption_variants: Sequence[str],
        trigger: str,
    ) -> Batch:
        base, sizes = self._base, torch.tensor([world.SIZE, world.SIZE, 0, 0, *[world.SIZE] * 2])
        samples = []
        for image, caption in pictures:
            latent = base.encode_image(torch.from_numpy(np.array(image)) / 255)
            sample = Sample(latent, base.encode_text(""), sizes)
            texts = (base.encode_text(worded(each, caption, trigger)) for each in caption_variants)
            samples += [replace(sample, text=text) for text in texts]
        Random(0).shuffle(samples)
        t = ((torch.arange(_DRAWS) + 0.5) * len(base.schedule) / _DRAWS).long()
        return noised(base, (samples * _DRAWS)[:_DRAWS], t, torch.Generator().manual_seed(0))

    def loss(self, backbone: DiffusersBackbone) -> float:
        """With captions worded as in training."""
        return _loss(backbone, self._held_out)

    def gain(self, backbone: DiffusersBackbone) -> float:
        """How far the loss has fallen, with the trigger anywhere in new wordings."""
        return self._base_reworded - _loss(backbone, self._reworded)

    def leak(self, backbone: DiffusersBackbone) -> float:
        """The mean squared change to the answer, on ordinary pictures and without the trigger."""
        return (_answer(backbone, self._without) - self._base_answer).square().mean().item()
