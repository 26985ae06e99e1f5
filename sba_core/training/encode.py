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

from ..data.cache import DiskCache, key_of
from ..data.dataset import Crop, Dataset, Example
from ..data.images import NoMemoryError
from ..data.wordings import wordings
from ..errors import SBAError
from ..model.backbone import Backbone, Text
from ..model.loss import Sample
from ..progress import Listener, ignore
from .distributed import SINGLE_PROCESS, ProcessGroup, fill_cache
from .samples import Caption, Encoded, Item

_VAE_SCALE = 8


@contextmanager
def encoded(
    backbone: Backbone,
    dataset: Dataset | Sequence[Sample],
    draws: int = 1,
    listener: Listener = ignore,
    group: ProcessGroup = SINGLE_PROCESS,
) -> Iterator[Encoded]:
    """Within the `with`, the samples can be read without the encoders or the user's folder.

    No picture gets more caption variants than it can be seen with, in a run that `draws` so many.
    """
    if not isinstance(dataset, Dataset):
        yield _given(backbone, dataset)
        return
    with dataset.cache.in_use():
        pictures = _Pictures(backbone, dataset.cache)
        pictures.encode(dataset.everything, listener, group)  # first: one encoder loads at a time
        own, others = pictures.kept(dataset.examples), pictures.kept(dataset.regularisation)
        if not own:
            raise SBAError(f"No picture is left to train on. {pictures.left_out[0]}")

        def caption_variants(examples: list[Example]) -> list[list[str]]:
            epochs = math.ceil(draws / max(1, sum(example.repeats for example in examples)))
            return [wordings(e.text, e.settings, epochs * e.repeats) for e in examples]

        said = caption_variants(own) + caption_variants(others)
        wanted = (text for each in said for text in each)
        texts = _captions(backbone, dataset.cache, wanted, listener=listener, group=group)
        items = [
            pictures.item(example, [texts[text] for text in each])
            for example, each in zip(own + others, said, strict=True)
        ]
        yield Encoded(items[: len(own)], texts[""].read(), items[len(own) :], pictures.left_out)


def _cached(cache: DiskCache, key: str) -> dict[str, Tensor]:
    if (data := cache.get(key)) is None:
        raise SBAError(
            f"The cache in {cache.folder} was deleted or damaged during the run. Run again."
        )
    return load(data)


class _Pictures:
    def __init__(self, backbone: Backbone, cache: DiskCache) -> None:
        self._backbone, self._cache = backbone, cache
        self._vae, self._lost = backbone.vae_hash.cache_key(), set[str]()
        self.left_out: list[str] = []

    def _keys(self, example: Example) -> tuple[list[str], str | None]:
        """Return the keys of its latents and of its mask, apart so a new mask needs no VAE."""
        sides = (False, True) if example.settings.flip else (False,)
        latents = [key_of("latent", self._vae, example.pixels_key, side) for side in sides]
        return latents, key_of("mask", example.mask_key) if example.mask else None

    def _entries(self, example: Example) -> list[str]:
        latents, mask = self._keys(example)
        return [*latents, mask] if mask else latents

    def encode(self, examples: Sequence[Example], listener: Listener, group: ProcessGroup) -> None:
        fill_cache(
            examples,
            phase="Encoding pictures",
            prepare=self._decode,
            finish=self._finish,
            keys_of=self._entries,
            cache=self._cache,
            group=group,
            listener=listener,
        )
        group.check_same({"readable pictures": [example.name for example in self.kept(examples)]})

    def _decode(self, example: Example) -> Crop | SBAError | None:
        if all(map(self._cache.get, self._entries(example))):
            return None
        try:
            return example.crop()
        except NoMemoryError:
            raise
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
            if self._cache.get(key) is None:  # a duplicate may have made it meanwhile
                pixels = torch.from_numpy(np.array(crop.pixels)) / 255
                latent = self._backbone.encode_image(pixels.flip(1) if mirrored else pixels)
                if not latent.isfinite().all():
                    raise SBAError(f"The VAE gave NaN for {example.name}. Use another SDXL VAE.")
                self._put(key, latent)
        if mask and crop.mask is not None:
            self._put(mask, torch.from_numpy(np.array(crop.mask.reduce(_VAE_SCALE))) / 255)

    def _put(self, key: str, tensor: Tensor) -> None:
        self._cache.put(key, save({"values": tensor.to("cpu", torch.float32).contiguous()}))

    def kept(self, examples: Sequence[Example]) -> list[Example]:
        return [e for e in examples if e.picture.file.path.as_posix() not in self._lost]

    def item(self, example: Example, captions: list[Caption]) -> Item:
        (latents, mask), (width, height) = self._keys(example), example.framing.bucket
        return Item(
            shape=(height // _VAE_SCALE, width // _VAE_SCALE),
            sizes=example.framing.size_conditioning,
            latents=[partial(_values, self._cache, key) for key in latents],
            captions=captions,
            mask=partial(_values, self._cache, mask) if mask else None,
            repeats=example.repeats,
        )


def _values(cache: DiskCache, key: str) -> Tensor:
    return _cached(cache, key)["values"]


def _text(cache: DiskCache, key: str) -> Text:
    return Text(**_cached(cache, key))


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
    backbone: Backbone,
    cache: DiskCache,
    texts: Iterable[str],
    listener: Listener,
    group: ProcessGroup,
) -> dict[str, Caption]:
    """Encode each of the texts, and the empty one, into the cache."""
    encoder = backbone.clip_hash.cache_key(), backbone.dtype, backbone.unet.c_dim
    keys = {text: key_of("text", encoder, text) for text in dict.fromkeys(("", *texts))}
    found = {}

    def cached_length(text: str) -> int:
        data = cache.get(keys[text])
        return len(load(data)["context"]) if data else 0

    def finish(text: str, tokens: int) -> None:
        if not tokens:
            new = _encode_text(backbone, text)
            cache.put(keys[text], save(new._asdict()))
            tokens = len(new.context)
        found[text] = Caption(tokens, partial(_text, cache, keys[text]), words=[text])

    fill_cache(
        list(keys),
        phase="Encoding captions",
        prepare=cached_length,
        finish=finish,
        keys_of=lambda text: [keys[text]],
        cache=cache,
        group=group,
        listener=listener,
    )
    return found


def _given(backbone: Backbone, samples: Sequence[Sample]) -> Encoded:
    """Check that samples which something else has encoded suit the model, and wrap them."""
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
