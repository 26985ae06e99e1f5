"""A checked dataset, and the pixels that it trains on."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from PIL import Image

from ..errors import SBAError
from ..settings import DatasetSettings
from . import images
from .buckets import Framing, Size
from .cache import DiskCache
from .captions import with_trigger
from .checking import content_digest
from .listing import File, Skipped
from .wordings import first_wording

NOT_UNICODE = "Not Unicode, so read as Windows-1252"  # a remark


@dataclass(frozen=True)
class CheckedImage:
    """An image file as it was when it was checked."""

    file: File
    digest: str
    orientation: int

    def decode(self, size: Size) -> images.Picture:
        with self.file.open(images.MAX_BYTES) as opened:
            if content_digest(opened) != self.digest:
                raise SBAError("changed after it was checked")
            return images.decode(opened, size, orientation=self.orientation)


class Crop(NamedTuple):
    pixels: Image.Image
    mask: Image.Image | None  # white where the loss counts


@dataclass(frozen=True)
class Example:
    picture: CheckedImage
    mask: CheckedImage | None  # the picture itself, for its alpha
    framing: Framing
    text: str  # from a caption or a folder's name, with one alternative on each line
    settings: DatasetSettings  # its own, as subsets and joined datasets may differ
    repeats: int
    captioned: bool
    look: str
    prefix: str = ""  # before its name, in a joined dataset

    @property
    def name(self) -> str:
        return self.prefix + self.picture.file.name

    @property
    def caption(self) -> str:
        return with_trigger(first_wording(self.text), self.settings.trigger)

    @property
    def pixels_key(self) -> tuple[object, ...]:
        """All that decides the crop's pixels."""
        return self.picture.digest, self.framing.bucket

    @property
    def mask_key(self) -> tuple[object, ...]:
        if (mask := self.mask) is None:
            return ()
        return mask.digest, mask.orientation, mask is self.picture, self.framing.bucket

    def crop(self, size: Size | None = None) -> Crop:
        """Decode and crop the picture, at the bucket's size or at another of the same shape."""
        size = size or self.framing.bucket
        picture = self.picture.decode(size)
        if self.mask is None or self.mask is self.picture:
            return Crop(picture.on("white"), picture.alpha if self.mask else None)
        return Crop(picture.on("white"), self.mask.decode(size).on("black").convert("L"))


@dataclass(frozen=True)
class Dataset:
    examples: tuple[Example, ...]
    regularisation: tuple[Example, ...]
    skipped: tuple[Skipped, ...]
    remarks: dict[str, list[str]]  # something that the user should know -> the files concerned
    settings: DatasetSettings
    cache: DiskCache
    name: str  # of its folder, unless it was joined from several
    validation: tuple[Example, ...] = ()

    @property
    def everything(self) -> tuple[Example, ...]:
        return self.examples + self.regularisation

    def plain(self) -> "Dataset":
        """Return a copy to measure a loss on: each picture as it is, with its whole caption."""
        plain = partial(replace, flip=False, shuffle_tags=False, tag_dropout=0.0)
        examples = tuple(replace(e, settings=plain(e.settings)) for e in self.examples)
        return replace(self, examples=examples, regularisation=(), settings=plain(self.settings))

    def validation_split(self) -> "Dataset | None":
        if not self.validation:
            return None
        return replace(self, examples=self.validation, regularisation=(), validation=())
