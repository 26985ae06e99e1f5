"""Writing a file all or nothing."""

import os
from pathlib import Path
from uuid import uuid4

PARTIAL = ".sba-partial"


def write_whole(
    path: Path, *parts: bytes, durable: bool = True, scratch: Path | None = None
) -> None:
    """Readers see the old file or the new one. Only a `durable` one outlasts a power cut.

    A kill leaves a partial file in `scratch`, a folder on the same disk, or else beside `path`.
    """
    partial = (scratch or path.parent) / f".{uuid4().hex}{PARTIAL}"
    try:
        with partial.open("xb") as file:
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
