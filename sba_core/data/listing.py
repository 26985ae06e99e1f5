"""The files under a folder, within limits and within the allowed roots."""

import os
import posixpath
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..errors import SBAError
from .cache import CLOCK_TICK

MAX_FILES = 200_000
MAX_DEPTH = 32
ADD_A_ROOT = "list its parent under `datasets` in ComfyUI's extra_model_paths.yaml"
_OUTSIDE = f"a link that leaves the allowed folders; to allow its target, {ADD_A_ROOT}"
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_LITTER |= {"_controls", "_latent_cache", "_t_e_cache"}  # ai-toolkit's

Roots = Sequence[Path] | None  # resolved folders outside which nothing is read; None allows all


class Skipped(NamedTuple):
    file: str
    reason: str


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def suffix_of(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def is_listed(name: str) -> bool:
    """Whether to list a name: not what systems and other trainers leave beside pictures."""
    return not (name.startswith(".") or name.lower() in _LITTER or name.lower().endswith(".npz"))


def is_within(path: Path | str, roots: Roots) -> bool:
    """Whether the path lies under a root, after following `..`, links and Windows' junctions."""
    return roots is None or any(map(Path(os.path.realpath(path)).is_relative_to, roots))


@dataclass(frozen=True)
class File:
    name: str  # within the dataset, with forward slashes
    path: Path
    roots: Roots

    @contextmanager
    def open(self, limit: int) -> Iterator[BinaryIO]:
        """Open it, if it has at most `limit` bytes. No dataset file is read in another way."""
        if not is_within(self.path, self.roots):
            raise SBAError(_OUTSIDE)
        try:
            if (size := self.path.stat().st_size) > limit:
                raise SBAError(f"larger than the limit of {limit:,} bytes ({size:,})")
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise SBAError(f"unreadable ({error.strerror})") from error


def stamp_of(path: Path) -> tuple[int, ...]:
    """Return numbers that change when the file does, or none once it is gone."""
    with suppress(OSError):
        stat = path.stat()
        return stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size, stat.st_ino
    return ()


def is_settled(stamp: tuple[int, ...], now: int) -> bool:
    """Whether the stamp is old enough that the file could not change again and keep it."""
    return all(abs(now - changed) > CLOCK_TICK for changed in stamp[:2])


class Listing(NamedTuple):
    files: list[File]
    skipped: list[Skipped]


def list_folder(folder: Path, roots: Roots = None, prefix: str = "") -> Listing:
    """List the files, sorted by name. Links are followed, and each real folder is read once."""
    if not folder.is_dir():
        raise SBAError(f"The dataset folder {folder} does not exist.")
    top = folder.resolve()
    waiting, seen, left = deque([(top, prefix, 0)]), {top}, MAX_FILES
    if not is_within(top, roots):
        raise SBAError(f"{folder.name} is {_OUTSIDE}.")
    found, skipped = [], []
    while waiting:
        parent, place, depth = waiting.popleft()
        if depth > MAX_DEPTH:
            raise SBAError(f"{top.name} has folders over {MAX_DEPTH} deep. Move the pictures up.")
        try:
            with os.scandir(parent) as scan:
                entries = list(islice(scan, left + 1))
        except OSError as error:
            skipped.append(Skipped(place.rstrip("/") or ".", f"unreadable ({error.strerror})"))
            continue
        if (left := left - len(entries)) < 0:
            raise SBAError(f"{top.name} holds over {MAX_FILES:,} files. Choose a smaller folder.")
        # Links last, so that a folder is known by its own name.
        for entry in sorted(entries, key=lambda entry: (entry.is_symlink(), entry.name)):
            name = place + entry.name
            if not is_listed(entry.name):
                continue
            if entry.is_file(follow_symlinks=False):
                found.append((name, entry.path))
            elif not is_within(real := Path(os.path.realpath(entry.path)), roots):
                skipped.append(Skipped(name, _OUTSIDE))
            elif real.is_file():
                found.append((name, entry.path))
            elif not real.is_dir():
                skipped.append(Skipped(name, "a broken link, or not an ordinary file"))
            elif real in seen or top.is_relative_to(real):
                skipped.append(Skipped(name, "a link to a folder that is read already"))
            else:
                seen.add(real)
                waiting.append((real, f"{name}/", depth + 1))
    return Listing([File(name, Path(path), roots) for name, path in sorted(found)], skipped)


def check_outside(paths: Iterable[Path | None], datasets: Iterable[Path | None]) -> None:
    """Refuse to write among a dataset's pictures."""
    folders = [folder.resolve() for folder in datasets if folder]
    for path in filter(None, paths):
        if is_within(path, folders):
            raise SBAError(f"{path} is among the pictures. Choose a place outside the dataset.")
