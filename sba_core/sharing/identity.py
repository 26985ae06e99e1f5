"""What a workflow records about an adapter file, so that it can be known under any name."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import SBAError

CHUNK = 1 << 20
_TAIL = 4096
_LONGEST_SOURCE = 2000
_DAMAGED = "The workflow's record of its adapters is damaged. Choose the adapter again."


class FileIdentity(NamedTuple):
    sha256: str
    tail: str = ""  # a digest of the last bytes, which rules out other files without hashing them
    source: str = ""  # text for whoever lacks the file. It is never fetched

    @classmethod
    def read(cls, entry: Any) -> "FileIdentity":
        values = [entry.get(key, "") for key in cls._fields] if isinstance(entry, dict) else [0]
        if not all(isinstance(value, str) for value in values):
            raise SBAError(_DAMAGED)
        sha256, tail, source = map(str, values)
        if not re.fullmatch("[0-9a-fA-F]{64}", sha256):
            raise SBAError(_DAMAGED)
        return cls(sha256.lower(), tail, source[:_LONGEST_SOURCE])


def recorded(hashes: str, name: str) -> FileIdentity | None:
    """Look a name up in SBA Loader's `hashes`. Entries are by name, so a new one starts afresh."""
    try:
        entry = json.loads(hashes or "{}").get(name)
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise SBAError(_DAMAGED) from None
    return None if entry is None else FileIdentity.read(entry)


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def tail_of(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL, 0))
        return hashlib.sha256(file.readall()).hexdigest()[:16]
