"""Lending a dataset's uncaptioned pictures to a tagger, and taking its captions back."""

from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from ..errors import SBAError
from ..prefetch import prefetch_map
from ..progress import Listener
from . import captions
from .dataset import Dataset, Example

MAX_PICTURES = 5000  # ComfyUI holds them all at once, at up to 3 MB each
_SIDE = 512  # taggers look at 448 pixels or so


def _uncaptioned(dataset: Dataset) -> list[Example]:
    return [e for e in (*dataset.everything, *dataset.validation) if not e.captioned]


def uncaptioned_pictures(dataset: Dataset, listener: Listener) -> list[Image.Image]:
    """Return a small copy of the crop of each picture that has no caption."""
    if len(wanted := _uncaptioned(dataset)) > MAX_PICTURES:
        raise SBAError(
            f"{len(wanted):,} pictures have no caption, and at most {MAX_PICTURES:,} can be tagged "
            "in a workflow. Let a tagger write caption files beside them."
        )

    def crop(example: Example) -> Image.Image:
        width, height = example.framing.bucket
        longest = max(width, height, _SIDE)
        return example.crop((width * _SIDE // longest, height * _SIDE // longest)).pixels

    crops: list[Image.Image] = []
    prefetch_map(
        "Reading pictures",
        wanted,
        prepare=crop,
        finish=lambda _, pixels: crops.append(pixels),
        listener=listener,
    )
    return crops


def with_captions(dataset: Dataset, texts: Sequence[str]) -> Dataset:
    """Give the pictures of `uncaptioned_pictures` these captions, in that order."""
    if len(texts) != len(wanted := _uncaptioned(dataset)):
        raise SBAError(
            f"{len(wanted)} pictures have no caption, and the tagger gave {len(texts)}. Give it "
            "the pictures of SBA Uncaptioned Pictures, from the same SBA Dataset."
        )
    if any(len(text.encode(errors="replace")) > captions.MAX_BYTES for text in texts):
        raise SBAError(f"A tagger's caption is over the limit of {captions.MAX_BYTES:,} bytes.")
    given = {id(e): captions.tidy(text) for e, text in zip(wanted, texts, strict=True)}

    def captioned(examples: tuple[Example, ...]) -> tuple[Example, ...]:
        return tuple(
            replace(e, text=text, captioned=True) if (text := given.get(id(e))) else e
            for e in examples
        )

    return replace(
        dataset,
        examples=captioned(dataset.examples),
        regularisation=captioned(dataset.regularisation),
        validation=captioned(dataset.validation),
    )
