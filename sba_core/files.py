"""Writing files all or nothing and over nothing of the user's, among programs that hold them.

On Windows a file cannot be replaced or deleted while a virus scanner or a sync client has it open,
which they do to each new one.
"""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count, repeat
from pathlib import Path, PurePath
from typing import TypeVar
from uuid import uuid4

from .errors import SBAError

T = TypeVar("T")

PARTIAL = ".sba-partial"
BRIEFLY = (0.01, 0.05, 0.2, 0.7)  # seconds between tries
_AT_LENGTH = (*BRIEFLY, *[1.0] * 15)  # a scan of a few hundred megabytes takes seconds
_LONGEST_NAME = 255  # bytes


class WriteError(SBAError):
    """A file could not be written."""


def partial_name() -> str:
    """Short, as Windows limits a path to 260 characters."""
    return f".{uuid4().hex[:12]}{PARTIAL}"


def retry_while_held(action: Callable[[], T], waits: tuple[float, ...] = _AT_LENGTH) -> T:
    """Do it, and try again for a while if the file is held."""
    for wait in waits:
        with suppress(PermissionError):
            return action()
        time.sleep(wait)
    return action()


def move(source: Path, target: Path, waits: tuple[float, ...] = _AT_LENGTH) -> Path:
    return retry_while_held(lambda: source.replace(target), waits)


def discard(path: Path) -> bool:
    """Delete a file that is no longer needed. Return False if it is still there."""
    try:
        retry_while_held(lambda: path.unlink(missing_ok=True), BRIEFLY)
    except OSError:
        return False
    return True


def numbered(path: Path) -> Iterator[Path]:
    """Yield the path, and then its name with _2, _3 and so on."""
    yield path
    for number in count(2):
        yield path.with_stem(f"{path.stem}_{number}")


def _rename_without_replacing(source: Path, target: Path) -> None:
    if os.name == "nt":
        source.rename(target)
        return
    try:
        os.link(source, target)
    except OSError:  # the target exists, which this raises again, or the disk has no hard links
        target.touch(exist_ok=False)
        source.replace(target)


def atomic_write(
    path: Path,
    *parts: bytes,
    durable: bool = True,
    overwrite: bool = True,
    scratch: Path | None = None,
) -> None:
    """Write so that readers see the old file or the new one. A `durable` one outlasts a power cut.

    Without `overwrite`, a file that is there or appears meanwhile raises FileExistsError. A kill
    leaves a partial file in `scratch`, a folder on the same disk, or else beside `path`.
    """
    partial = (scratch or path.parent) / partial_name()
    rename = Path.replace if overwrite else _rename_without_replacing
    try:
        with partial.open("xb") as file:
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        retry_while_held(lambda: rename(partial, path), _AT_LENGTH if durable else BRIEFLY)
    finally:
        discard(partial)


@contextmanager
def explaining_errors(folder: Path) -> Iterator[None]:
    """Turn a failure to write in `folder` into a WriteError that says what to do."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FileExistsError) and folder.is_dir():
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make room on that disk" if full else "Make it writable, or choose another output"
        raise WriteError(f"Cannot write in {folder}: {error.strerror}. {remedy}.") from error


def write_new(path: Path, data: bytes) -> Path:
    """Write under this name, or under a free number if it has been taken. Return the path."""
    names = numbered(path)
    with explaining_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            with suppress(FileExistsError):
                atomic_write(path := next(names), data, overwrite=False)
                return path


def exists_already(path: Path) -> SBAError:
    return SBAError(f"{path} exists already. Choose another name.")


def check_name_length(path: PurePath, ending: str = "") -> None:
    """Refuse a name that file systems would not take once `ending` is added to its stem."""
    for part, added in zip(reversed(path.parts), chain([ending], repeat("")), strict=False):
        if (excess := len(os.fsencode(part + added)) - _LONGEST_NAME) > 0:
            raise SBAError(
                f"The name {part[:30]}... is too long for a file. Shorten it by {excess} Latin "
                "letters, or fewer of another script."
            )


def check_writable(path: Path, suffix: str = "", ending: str = "_99") -> None:
    """Refuse an output that could not be written, before any work. Nothing is left behind."""
    if suffix and path.suffix != suffix:
        raise SBAError(f"The output's name must end in {suffix}: {path}")
    check_name_length(path, ending)
    with explaining_errors(path.parent):
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        # Tried, since Windows' permissions cannot be asked. Not with tempfile, which retries there.
        name = partial_name()
        if os.name == "nt":  # which may also limit the whole path, to 260 characters
            needed = len(str(path.absolute().relative_to(folder))) + len(ending)
            name = name.rjust(min(needed, _LONGEST_NAME), "_")
        (folder / name).touch(exist_ok=False)
        discard(folder / name)


def check_new(path: Path, suffix: str) -> None:
    """Refuse an output that exists, or could not be written."""
    check_writable(path, suffix)
    if os.path.lexists(path):
        raise exists_already(path)
