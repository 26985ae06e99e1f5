"""A folder of pictures, read into a checked dataset."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import SBAError
from ..progress import Listener, ignore
from ..settings import DatasetSettings
from .cache import DiskCache
from .dataset import Dataset
from .listing import File, Roots, Skipped, is_within, list_folder, suffix_of
from .reader import Reader
from .structure import Role
from .subsets import Subset, find_subsets

MAX_EPOCH = 2_000_000  # pictures times their repeats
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
    found = find_subsets(folder, roots)
    subsets, skipped, others = found.subsets, found.skipped, None
    if regularisation:
        if top.is_relative_to(other := regularisation.resolve()):
            raise SBAError("The regularisation folder holds the dataset itself. Choose another.")
        inside = other.is_relative_to(top)
        prefix = f"{other.relative_to(top).as_posix() if inside else other.name}/"
        if inside:
            subsets = [_without(subset, prefix) for subset in subsets]
        files, more = list_folder(regularisation, roots, prefix)
        skipped += more
        others = Subset(other, files, role=Role.REGULARISATION)

    reader = Reader(settings, cache, listener, skipped)
    with cache.in_use():
        for subset in subsets:
            reader.read(subset, with_regularisation=others is None)
        if others:
            reader.read(others, with_regularisation=True)
    dataset = Dataset(
        examples=tuple(reader.examples[Role.TRAIN]),
        regularisation=tuple(reader.examples[Role.REGULARISATION]),
        validation=tuple(reader.examples[Role.VALIDATION]),
        skipped=tuple(dict.fromkeys(skipped)),
        remarks=found.remarks | reader.remarks,
        settings=settings,
        cache=cache,
        name=top.name,
    )
    if not dataset.examples:
        files = [file for subset in subsets for file in subset.files]
        raise NothingToTrainError(_nothing_in(top, files, dataset.skipped), dataset)
    if others and not dataset.regularisation:
        theirs = [each for each in skipped if each.file.startswith(prefix)]
        raise SBAError(_nothing_in(others.folder, others.files, theirs))
    check_epoch(dataset)
    return dataset


def check_epoch(dataset: Dataset) -> None:
    if (epoch := sum(example.repeats for example in dataset.everything)) > MAX_EPOCH:
        raise SBAError(
            f"With its repeats, {dataset.name or 'the dataset'} has {epoch:,} pictures, and the "
            f"limit is {MAX_EPOCH:,}. Lower its repeats."
        )


def _without(subset: Subset, prefix: str) -> Subset:
    files = [file for file in subset.files if not file.name.lower().startswith(prefix.lower())]
    return replace(subset, files=files)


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
