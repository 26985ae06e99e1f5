"""A folder of pictures, read into a checked dataset."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..errors import SBAError
from ..progress import Listener, ignore
from ..settings import DatasetSettings
from . import captions, images
from .buckets import STEP, Framing, choose_bucket
from .cache import DiskCache
from .checking import Facts, check
from .dataset import CheckedImage, Dataset, Example
from .layout import Layout, is_kohya_project, place_of, suffix_of
from .listing import File, Roots, Skipped, is_within, list_folder

MAX_EPOCH = 2_000_000  # pictures times their repeats
_SAME_SHAPE = 0.02  # between the aspect ratios of a picture and its mask
_NAMED = 20


class NothingToTrainError(SBAError):
    def __init__(self, message: str, dataset: Dataset) -> None:
        super().__init__(message)
        self.dataset = dataset


def read_dataset(
    folder: Path,
    settings: DatasetSettings,
    listener: Listener = ignore,
    regularisation: Path | None = None,
    roots: Roots = None,
    cache: DiskCache | None = None,
) -> Dataset:
    """Check every picture, so that bad ones are named now. Nothing is written in the folders."""
    cache, top = cache or DiskCache(), folder.resolve()
    if is_within(cache.folder, [each.resolve() for each in (folder, regularisation) if each]):
        raise SBAError(
            f"The cache, {cache.folder}, lies inside the dataset. Choose a folder of pictures, "
            "or set the environment variable SBA_CACHE_DIR to a folder elsewhere."
        )
    files, skipped = list_folder(folder, roots)
    others: list[File] = []
    if is_kohya_project(files):
        files, others = _without(files, "reg/")
        files, samples = _without(files, "model/sample/")
        if samples:
            skipped.append(Skipped("model/sample", "kohya's own sample pictures"))
    if regularisation:
        if top.is_relative_to(other := regularisation.resolve()):
            raise SBAError("The regularisation folder holds the dataset itself. Choose another.")
        inside = other.is_relative_to(top)
        prefix = f"{other.relative_to(top).as_posix() if inside else other.name}/"
        files = _without(files, prefix)[0] if inside else files
        if others and not other.is_relative_to(top / "reg"):
            skipped.append(Skipped("reg", "another regularisation folder was chosen"))
        others, more = list_folder(regularisation, roots, prefix)
        skipped += more

    reader = _Reader(settings, cache, listener, skipped)
    with cache.in_use():
        examples = reader.read(top, files, [top.name], captions.tidy(settings.trigger))
        regularising = reader.read(regularisation or top / "reg", others, above=[], trigger="")
    named = tuple(dict.fromkeys(skipped))
    dataset = Dataset(examples, regularising, named, reader.remarks, settings=settings, cache=cache)
    if not examples:
        raise NothingToTrainError(_nothing_in(top, files, skipped), dataset)
    if regularisation and not regularising:
        theirs = [each for each in skipped if each.file.startswith(prefix)]
        raise SBAError(_nothing_in(regularisation, others, theirs))
    if (epoch := sum(example.repeats for example in dataset.everything)) > MAX_EPOCH:
        raise SBAError(
            f"With its repeats, {top.name} has {epoch:,} pictures, and the limit is "
            f"{MAX_EPOCH:,}. Lower the numbers in its folders' names."
        )
    return dataset


def _without(files: Sequence[File], prefix: str) -> tuple[list[File], list[File]]:
    """Split the files into those outside a subfolder and those inside it."""
    outside = [file for file in files if not file.name.lower().startswith(prefix.lower())]
    inside = [file for file in files if file.name.lower().startswith(prefix.lower())]
    return outside, inside


def _nothing_in(folder: Path, files: Sequence[File], skipped: Sequence[Skipped]) -> str:
    if skipped:
        state = " ".join(f"{file}: {reason}." for file, reason in skipped[:_NAMED])
        if len(skipped) > _NAMED:
            state += f" And {len(skipped) - _NAMED} more."
    else:
        kinds = Counter(suffix_of(file.name) or "no extension" for file in files).most_common(5)
        found = ", ".join(f"{count} {kind}" for kind, count in kinds)
        state = f"It holds only other files ({found})." if files else "The folder is empty."
        state += " Add PNG, JPEG or WebP pictures."
    return f"{folder.name} has no picture to train on. {state}"


class _Reader:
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
        self.remarks: dict[str, list[str]] = defaultdict(list)

    def read(
        self, folder: Path, files: Sequence[File], above: list[str], trigger: str
    ) -> tuple[Example, ...]:
        """Make the examples. `above` names the folder that names start from, if that counts."""
        layout, use_masks = Layout(files), self._settings.masks != "off"
        masks = {p.name: m for p in layout.pictures if use_masks and (m := layout.mask_of(p))}
        facts = check(folder, [*layout.pictures, *masks.values()], self._cache, self._listener)
        self._skipped += layout.skipped
        examples = []
        for file in layout.pictures:
            place = place_of([*above, *file.name.split("/")[:-1]])
            try:
                text, found = layout.caption_of(file), _usable(facts[file.name], place.repeats)
                picture = CheckedImage(file, found.digest, found.orientation)
                mask = picture if self._settings.masks == "alpha" and found.transparent else None
                if sidecar := masks.get(file.name):
                    mask = self._mask(sidecar, facts[sidecar.name], found)
            except SBAError as error:
                self._skipped.append(Skipped(file.name, str(error)))
                continue
            size = found.width, found.height
            framing = Framing(size, choose_bucket(size, self._settings.resolution))
            example = Example(
                picture=picture,
                mask=mask,
                framing=framing,
                text=text or place.subject or ("" if trigger else place.folder),
                trigger=trigger,
                repeats=place.repeats,
                captioned=bool(text),
                look=found.look,
            )
            examples.append(example)
        self.remarks["Caption files used instead of a table's row"] += layout.overruled
        for name in layout.unused:
            wanted = suffix_of(name) in (*captions.SUFFIXES, *images.SUFFIXES)
            self.remarks["Captions and masks not used" if wanted else "Other files"].append(name)
        return tuple(examples)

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


def _usable(facts: Facts | str, repeats: int) -> Facts:
    if not repeats:
        raise SBAError("its folder's name asks for 0 repeats")
    if isinstance(facts, str):
        raise SBAError(facts)
    if min(facts.width, facts.height) < STEP:
        raise SBAError(
            f"too small: {facts.width}x{facts.height}, and each side needs {STEP} pixels"
        )
    return facts
