"""Writing a file all or nothing, among programs that hold files open.

On Windows a file cannot be replaced or deleted while a virus scanner or a sync client has it open,
which they do to each new one.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

T = TypeVar("T")

PARTIAL = ".sba-partial"
BRIEFLY = (0.01, 0.05, 0.2, 0.7)  # seconds between tries
_AT_LENGTH = (*BRIEFLY, *[1.0] * 15)  # a scan of a few hundred megabytes takes seconds


def partial_name() -> str:
    """Short, as Windows limits a path to 260 characters."""
    return f".{uuid4().hex[:12]}{PARTIAL}"


def once_released(action: Callable[[], T], waits: tuple[float, ...] = _AT_LENGTH) -> T:
    """Do it, and try again for a while if the file is held."""
    for wait in waits:
        with suppress(PermissionError):
            return action()
        time.sleep(wait)
    return action()


def move(source: Path, target: Path, waits: tuple[float, ...] = _AT_LENGTH) -> Path:
    return once_released(lambda: source.replace(target), waits)


def discard(path: Path) -> bool:
    """Delete a file that is no longer needed. False if it is held, and so is still there."""
    try:
        once_released(lambda: path.unlink(missing_ok=True), BRIEFLY)
    except PermissionError:
        return False
    return True


def write_whole(
    path: Path, *parts: bytes, durable: bool = True, scratch: Path | None = None
) -> None:
    """Readers see the old file or the new one. Only a `durable` one outlasts a power cut.

    A kill leaves a partial file in `scratch`, a folder on the same disk, or else beside `path`.
    """
    partial = (scratch or path.parent) / partial_name()
    try:
        with partial.open("xb") as file:
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        move(partial, path, _AT_LENGTH if durable else BRIEFLY)
    finally:
        discard(partial)
