"""File names that come from workflows, uploads and archives, which are untrusted."""

import os
import re
from pathlib import Path, PureWindowsPath

from .errors import SBAError

FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f\ud800-\udfff]')  # on Windows
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d|conin\$|conout\$) *(\.|$)", re.IGNORECASE)
_LONGEST = 200  # bytes, which leaves room for a number


def inside(name: str) -> Path | None:
    """Return the name as a path, with either kind of slash, or None if it could leave a folder.

    Ask before touching the disk: on Windows, looking at a network path signs in to it.
    """
    path = Path(name.replace("\\", "/"))
    return path if path.parts and not path.anchor and ".." not in path.parts else None


def portable(part: str) -> str:
    """Return the nearest name that every system can give a file."""
    part = FORBIDDEN.sub("_", part).encode()[:_LONGEST].decode(errors="ignore").rstrip(". ")
    return f"_{part}" if not part or _DEVICE.match(part) else part


def parts_of(name: str) -> tuple[str, ...]:
    """Split a name that is to be written under a folder, and refuse one that leads outside."""
    path = PureWindowsPath(name)
    if path.anchor or not path.parts or not all(part.strip(". ") for part in path.parts):
        raise SBAError(f"The name {name[:200]!r} leads outside its folder, and is refused.")
    return path.parts


def unchanged(name: str) -> Path:
    """Return the name as a path, or refuse it: others refer to the file, so it cannot change."""
    parts = parts_of(name)
    if "\0" in name or (os.name == "nt" and any(portable(part) != part for part in parts)):
        raise SBAError(f"This system cannot name a file {name[:200]!r}. Rename it.")
    return Path(*parts)
