"""Writing a file all or nothing."""

import os
import time
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

PARTIAL = ".sba-partial"


def partial_name() -> str:
    """Short, as Windows limits a path to 260 characters."""
    return f".{uuid4().hex[:12]}{PARTIAL}"


def move(source: Path, target: Path) -> Path:
    """On Windows a virus scanner or a sync client holds a new file for a moment."""
    for wait in (0.01, 0.05, 0.2, 0.7):
        with suppress(PermissionError):
            return source.replace(target)
        time.sleep(wait)
    return source.replace(target)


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
        move(partial, path)
    finally:
        partial.unlink(missing_ok=True)
