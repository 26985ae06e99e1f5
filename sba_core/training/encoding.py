"""Encoding a dataset into the disk cache. Only what is missing there reaches an encoder."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from ..data.captions import variants
from ..data.dataset import Crop, Dataset, Example
from ..data.store import Store, key_of
from ..errors import SBAError
from ..progress import Listener, ignore
from .backbone import Backbone, Text
from .dividing import work_through_together
from .samples import Caption, Encoded, Item, Sample
from .team import SOLO, Team

_VAE_SCALE = 8


@contextmanager
def encoded(
    backbone: Backbone,
    source: Dataset | Sequence[Sample],
    draws: int = 1,
    listener: Listener = ignore,
    team: Team = SOLO,
) -> Iterator[Encoded]:
    """Within the `with`, the samples can be read without the encoders or the user's folder.

    No picture gets more wordings than it can be seen with, in a run that `draws` so many.
    """
    if not isinstance(source, Dataset):
        yield _given(backbone, source)
        return
    with source.store.in_use():
        pictures = _Pictures(backbone, source.store, source.settings.flip)
        pictures.encode(source.everything, listener, team)  # first: one encoder loads at a time
        own, others = pictures.kept(source.examples), pictures.kept(source.regularisation)
        if not own:
            raise SBAError(f"No picture is left to train on. {pictures.left_out[0]}")

        def wordings(examples: list[Example]) -> list[list[str]]:
            epochs = math.ceil(draws / max(1, sum(example.repeats for example in examples)))
            return [
                variants(e.text, e.trigger, source.settings, epochs * e.repeats) for e in examples
            ]

        said = wordings(own) + wordings(others)
        texts = _captions(
            backbone, source.store, (text for each in said for text in each), listener, team
        )
        items = [
            pictures.item(example, [texts[text] for text in each])
            for example, each in zip(own + others, said, strict=True)
        ]
        yield Encoded(items[: len(own)], texts[""].read(), items[len(own) :], pictures.left_out)


def _stored(store: Store, key: str) -> dict[str, Tensor]:
    if (data := store.get(key)) is None:
        raise SBAError(
            f"The cache in {store.folder} was deleted or damaged during the run. Run again."
        )
    return load(data)


class _Pictures:
    def __init__(self, backbone: Backbone, store: Store, flip: bool) -> None:
        self._backbone, self._store, self._flip = backbone, store, flip
        self._vae, self._lost = backbone.vae_identity.cache_key(), set[str]()
        self.left_out: list[str] = []

    def _keys(self, example: Example) -> tuple[list[str], str | None]:
        """Of its latents, and of its mask. They are apart so that a new mask needs no VAE."""
        sides = (False, True)[: 1 + self._flip]
        latents = [key_of("latent", self._vae, example.pixels_key, side) for side in sides]
        return latents, key_of("mask", example.mask_key) if example.mask else None

    def _entries(self, example: Example) -> list[str]:
        latents, mask = self._keys(example)
        return [*latents, mask] if mask else latents

    def encode(self, examples: Sequence[Example], listener: Listener, team: Team) -> None:
        work = "Encoding pictures", examples, self._decode, self._finish, listener
        work_through_together(team, self._store, self._entries, *work)
        team.agree({"readable pictures": [example.name for example in self.kept(examples)]})

    def _decode(self, example: Example) -> Crop | SBAError | None:
        if all(map(self._store.get, self._entries(example))):
            return None
        try:
            return example.crop()
        except SBAError as error:
            return error

    @torch.no_grad()
    def _finish(self, example: Example, crop: Crop | SBAError | None) -> None:
        if isinstance(crop, SBAError):
            self._lost.add(example.picture.file.path.as_posix())
            self.left_out.append(f"Left out {example.name}: {crop}.")
        if not isinstance(crop, Crop):
            return
        latents, mask = self._keys(example)
        for mirrored, key in enumerate(latents):
            if self._store.get(key) is None:  # a duplicate may have made it meanwhile
                pixels = torch.from_numpy(np.array(crop.pixels)) / 255
                latent = self._backbone.encode_image(pixels.flip(1) if mirrored else pixels)
                if not latent.isfinite().all():
                    raise SBAError(f"The VAE gave NaN for {example.name}. Use another SDXL VAE.")
                self._put(key, latent)
        if mask and crop.mask is not None:
            self._put(mask, torch.from_numpy(np.array(crop.mask.reduce(_VAE_SCALE))) / 255)

    def _put(self, key: str, tensor: Tensor) -> None:
        self._store.put(key, save({"values": tensor.to("cpu", torch.float32).contiguous()}))

    def kept(self, examples: Sequence[Example]) -> list[Example]:
        return [e for e in examples if e.picture.file.path.as_posix() not in self._lost]

    def item(self, example: Example, captions: list[Caption]) -> Item:
        (latents, mask), (width, height) = self._keys(example), example.framing.bucket
        return Item(
            (height // _VAE_SCALE, width // _VAE_SCALE),
            example.framing.size_conditioning,
            [partial(_values, self._store, key) for key in latents],
            captions,
            partial(_values, self._store, mask) if mask else None,
            example.repeats,
        )


def _values(store: Store, key: str) -> Tensor:
    return _stored(store, key)["values"]


def _text(store: Store, key: str) -> Text:
    return Text(**_stored(store, key))


@torch.no_grad()
def _encode_text(backbone: Backbone, caption: str) -> Text:
    text = backbone.encode_text(caption)
    if len(text.pooled) != backbone.unet.c_dim:
        raise SBAError("The text encoder is not this model's. Use the model's own CLIP.")
    text = Text(*(part.to("cpu", backbone.dtype).contiguous() for part in text))
    if not all(part.isfinite().all() for part in text):
        raise SBAError(f"The text encoder gave NaN for {caption!r}. Use another SDXL CLIP.")
    return text


def _captions(
    backbone: Backbone, store: Store, texts: Iterable[str], listener: Listener, team: Team
) -> dict[str, Caption]:
    """Each of the texts, and the empty one."""
    encoder = backbone.clip_identity.cache_key(), backbone.dtype, backbone.unet.c_dim
    keys = {text: key_of("text", encoder, text) for text in dict.fromkeys(("", *texts))}
    found = {}

    def stored_length(text: str) -> int:
        data = store.get(keys[text])
        return len(load(data)["context"]) if data else 0

    def finish(text: str, tokens: int) -> None:
        if not tokens:
            new = _encode_text(backbone, text)
            store.put(keys[text], save(new._asdict()))
            tokens = len(new.context)
        found[text] = Caption(tokens, partial(_text, store, keys[text]))

    work = "Encoding captions", list(keys), stored_length, finish, listener
    work_through_together(team, store, lambda text: [keys[text]], *work)
    return found


def _given(backbone: Backbone, samples: Sequence[Sample]) -> Encoded:
    """Samples that something else has encoded, once they are known to suit the model."""
    empty, checked = _encode_text(backbone, ""), []
    for number, sample in enumerate(samples, 1):
        latent = sample.latent.to("cpu", torch.float32)
        text = Text(*(part.to("cpu", backbone.dtype) for part in sample.text))
        if [part.shape[-1] for part in text] != [part.shape[-1] for part in empty]:
            raise SBAError("The conditioning is not this model's. Encode it with the model's CLIP.")
        if not all(part.isfinite().all() for part in (latent, *text)):
            raise SBAError(
                f"Latent {number} or its conditioning holds NaN. SDXL's VAE overflows in fp16: "
                "encode in bf16 or fp32, or use SBA Dataset."
            )
        checked.append(replace(sample, latent=latent, text=text))
    return Encoded.holding(checked, empty)
