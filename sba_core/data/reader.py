"""Turning a subset's files into examples."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cache
from posixpath import basename, splitext

from ..errors import SBAError
from ..progress import Listener
from ..settings import DatasetSettings
from . import captions, images
from .buckets import STEP, Framing, choose_bucket
from .cache import DiskCache
from .checking import Facts, check
from .dataset import NOT_UNICODE, CheckedImage, Example
from .layout import Layout
from .listing import File, Skipped, folder_of, suffix_of
from .structure import Place, Role, Structure
from .subsets import Subset

_SAME_SHAPE = 0.02  # between the aspect ratios of a picture and its mask
_NOT_USED = "Captions and masks not used"


class Reader:
    """Turns files into examples, and collects what there is to say about the rest."""

    def __init__(
        self,
        settings: DatasetSettings,
        cache: DiskCache,
        listener: Listener,
        skipped: list[Skipped],
    ) -> None:
        self._settings, self._cache, self._listener = settings, cache, listener
        self._skipped = skipped
        self.examples: dict[Role, list[Example]] = defaultdict(list)
        self.remarks: dict[str, list[str]] = defaultdict(list)

    def read(self, subset: Subset, with_regularisation: bool) -> None:
        """Add the subset's examples, each under its role."""
        layout = Layout(subset.files, subset.caption_suffixes, subset.table)
        self._skipped += layout.skipped
        texts = (f.name for f in subset.files if f.name.lower().endswith(captions.SUFFIXES))
        captioned = set(map(folder_of, texts))
        structure = Structure(layout.pictures, captioned, subset.folder.name)
        pictures = self._with_roles(subset, layout, structure, with_regularisation)
        settings = self._settings_of(subset)
        masks = _masks(subset, layout, structure) if settings.masks != "off" else {}
        wanted = [file for file, _ in pictures]
        wanted += [masks[file.name] for file in wanted if file.name in masks]
        facts = check(subset.folder, wanted, self._cache, self._listener)
        untriggered, place_of = replace(settings, trigger=""), cache(structure.place_of)
        uncaptioned = []
        for file, role in pictures:
            own = untriggered if role is Role.REGULARISATION else settings
            place = Place(subset.repeats or 0, subset.subject, subset.folder.name)
            if subset.repeats is None:
                place = place_of(folder_of(file.name), role is not Role.REGULARISATION)
            try:
                text = subset.caption or self._caption(file, layout, own)
                found = _usable(facts[file.name], place.repeats)
                picture = CheckedImage(file, found.digest, found.orientation)
                mask = picture if settings.masks == "alpha" and found.transparent else None
                if sidecar := masks.get(file.name):
                    mask = self._mask(sidecar, facts[sidecar.name], found)
            except SBAError as error:
                self._skipped.append(Skipped(file.name, str(error)))
                continue
            if captions.has_placeholder(text) and not own.trigger and role is Role.TRAIN:
                raise SBAError(f"The caption of {file.name} holds [trigger]. Set the trigger.")
            uncaptioned += [file] * (not text)
            size = found.width, found.height
            fallback = place.subject or ("" if own.trigger else place.folder)
            example = Example(
                picture=picture,
                mask=mask,
                framing=Framing(size, choose_bucket(size, settings.resolution)),
                text=captions.fill_placeholder(_framed(text or fallback, subset), own.trigger),
                settings=own,
                repeats=place.repeats,
                captioned=bool(text),
                look=found.look,
            )
            self.examples[role].append(example)
        if not subset.subject and not subset.table:
            layout.check_no_caption_is_missed(uncaptioned)
        self._remark_on(layout)

    def _with_roles(
        self, subset: Subset, layout: Layout, structure: Structure, with_regularisation: bool
    ) -> list[tuple[File, Role]]:
        """Return the pictures to use, and name the folders that are left out."""
        pictures: list[tuple[File, Role]] = []
        paired = {mask.name for mask in structure.masks.values()}
        for file in layout.pictures:
            role, folder = structure.role_of(file)
            if subset.role and role is not Role.MASK:
                role, folder = subset.role, subset.folder.name
            if role is Role.MASK:
                self.remarks[_NOT_USED] += [file.name] * (file.name not in paired)
            elif role in (Role.SAMPLE, Role.TEST):
                self._skipped.append(Skipped(folder, role.value))
            elif role is Role.REGULARISATION and not with_regularisation:
                self._skipped.append(Skipped(folder, "another regularisation folder was chosen"))
            else:
                pictures.append((file, role))
        return pictures

    def _settings_of(self, subset: Subset) -> DatasetSettings:
        """Take from the subset each setting that the user has left at its default."""
        ours, default = self._settings, DatasetSettings()
        taken = {
            k: v for k, v in subset.settings.items() if getattr(ours, k) == getattr(default, k)
        }
        return replace(ours, **taken, trigger=captions.tidy(ours.trigger))

    @staticmethod
    def _caption(file: File, layout: Layout, settings: DatasetSettings) -> str:
        if settings.captions == "file_names":
            return captions.tidy(splitext(basename(file.name))[0])
        return layout.caption_of(file)

    def _remark_on(self, layout: Layout) -> None:
        self.remarks["Caption files used instead of a table's row"] += layout.overruled
        self.remarks[NOT_UNICODE] += dict.fromkeys(layout.not_unicode)
        for name in layout.unused:
            wanted = suffix_of(name) in (*captions.SUFFIXES, *images.SUFFIXES)
            self.remarks[_NOT_USED if wanted else "Other files"].append(name)

    def _mask(self, file: File, mask: Facts | str, picture: Facts) -> CheckedImage:
        """Check a mask. It turns with its picture, unless its EXIF or shape says otherwise."""
        if isinstance(mask, str):
            raise SBAError(f"its mask {file.name} is {mask}")
        if mask.black:
            raise SBAError(f"its mask {file.name} is all black; paint what to learn in white")

        def same_shape(orientation: int) -> bool:
            width, height = images.turned((mask.width, mask.height), orientation)
            return abs(math.log(width * picture.height / (height * picture.width))) < _SAME_SHAPE

        if mask.orientation == 1 != picture.orientation and same_shape(picture.orientation):
            if same_shape(1):
                self.remarks["Masks turned with their photos, to check by eye"].append(file.name)
            return CheckedImage(file, mask.digest, picture.orientation)
        if same_shape(1):
            return CheckedImage(file, mask.digest, mask.orientation)
        raise SBAError(
            f"its mask {file.name} is {mask.width}x{mask.height}, which is not the shape of its "
            f"{picture.width}x{picture.height}"
        )


def _masks(subset: Subset, layout: Layout, structure: Structure) -> dict[str, File]:
    """Return the masks by picture: from beside it, from a folder of masks, or the subset's own."""
    given = {
        splitext(basename(f.name))[0]: f
        for f in subset.masks
        if suffix_of(f.name) in images.SUFFIXES
    }
    masks = {
        p.name: layout.mask_of(p)
        or structure.masks.get(p.name)
        or (given.get(splitext(basename(p.name))[0]) if given else None)
        for p in layout.pictures
    }
    return {name: mask for name, mask in masks.items() if mask}


def _framed(text: str, subset: Subset) -> str:
    """Put the subset's prefix and suffix around each alternative, and use the usual separators."""
    lines = (f"{subset.before} {line} {subset.after}".strip() for line in text.split("\n"))
    text = "\n".join(lines)
    for own, usual in subset.separators.items():
        text = text.replace(own, usual)
    return text


def _usable(facts: Facts | str, repeats: int) -> Facts:
    if not repeats:
        raise SBAError("its folder is given 0 repeats")
    if isinstance(facts, str):
        raise SBAError(facts)
    if min(facts.width, facts.height) < STEP:
        raise SBAError(
            f"too small: {facts.width}x{facts.height}, and each side needs {STEP} pixels"
        )
    return facts
