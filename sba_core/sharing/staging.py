"""Taking in uploaded files: all of them or none, within a limit, and over nothing."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from ..adapter.file import verify_file
from ..errors import SBAError
from ..files import PARTIAL, move, partial_name
from ..names import parts_of, portable
from .identity import FileIdentity, sha256_of, tail_of
from .installed import SUFFIX, InstalledAdapters

MAX_BYTES = 16 * 10**9  # of an adapter, and of a bundle both packed and unpacked
_ABANDONED = 24 * 3600  # seconds


def check_size(what: str, size: int, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise SBAError(f"{what} is larger than the limit of {limit / 1e9:g} GB.")


def check_room(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise SBAError(f"This needs {size / 1e9:.1f} GB, and the disk has {free / 1e9:.1f} free.")


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """Yield a path in `folder` that no list shows. Whatever has it at the end is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob(f".*{PARTIAL}"):  # left by a kill
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > _ABANDONED:
                _remove(old)
    try:
        yield (path := folder / partial_name())
    finally:
        _remove(path)


class Staged(NamedTuple):
    name: str
    path: Path
    identity: FileIdentity


class Installed(NamedTuple):
    name: str
    sha256: str
    new: bool  # False if the same file was there already, under any name


def staged(name: str, path: Path) -> Staged:
    """Check the file. An adapter is known by its content, so its name can be tidied."""
    name = parts_of(name)[-1]
    verify_file(path, name)
    stem = name[: -len(SUFFIX)] if name.lower().endswith(SUFFIX) else name
    return Staged(portable(stem.lstrip(".")), path, FileIdentity(sha256_of(path), tail_of(path)))


def install(
    installed_adapters: InstalledAdapters, folder: Path, files: list[Staged]
) -> list[Installed]:
    """Move the files into `folder`, which is one of the installed adapters' roots."""
    installed, made = [], []
    try:
        for file in files:
            if (path := installed_adapters.matching(file.identity)) is None:
                made.append(path := _reserve(installed_adapters, folder, file.name))
                with file.path.open("r+b") as written:
                    os.fsync(written.fileno())
                move(file.path, path)
            name = installed_adapters.name_of(path)
            installed.append(Installed(name, file.identity.sha256, new=path in made))
    except BaseException:
        for path in made:
            _remove(path)
        raise
    return installed


def _reserve(installed_adapters: InstalledAdapters, folder: Path, stem: str) -> Path:
    """Create an empty file, under a name that hides no other adapter and that none hides."""
    for number in count(1):
        name = f"{stem}_{number}{SUFFIX}" if number > 1 else stem + SUFFIX
        if installed_adapters.named(name) is None:
            with suppress(FileExistsError):
                (folder / name).touch(exist_ok=False)
                break
    return folder / name
