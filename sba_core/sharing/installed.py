"""The installed adapters, by name and by content."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..data.cache import DiskCache, key_of
from ..data.listing import is_settled, stamp_of
from ..errors import SBAError
from ..names import inside
from .identity import FileIdentity, sha256_of, tail_of

SUFFIX = ".safetensors"


@dataclass(frozen=True)
class InstalledAdapters:
    roots: Sequence[Path]  # of two files with one name, the earlier root's is listed
    cache: DiskCache

    def files(self) -> Iterator[Path]:
        for root in self.roots:
            for parent, _, names in os.walk(root, followlinks=True):
                yield from (Path(parent, n) for n in sorted(names) if n.lower().endswith(SUFFIX))

    def named(self, name: str) -> Path | None:
        if not (name.lower().endswith(SUFFIX) and (relative := inside(name))):
            return None
        return next(filter(os.path.isfile, (root / relative for root in self.roots)), None)

    def name_of(self, path: Path) -> str:
        return path.relative_to(next(filter(path.is_relative_to, self.roots))).as_posix()

    def sha256(self, path: Path) -> str:
        """Return the file's SHA-256. A file is read once, and again only when it has changed."""
        now, stamp = time.time_ns(), stamp_of(path)
        if known := self.cache.get(key := key_of("sha256", str(path), stamp)):
            return known.decode()
        try:
            digest = sha256_of(path)
        except OSError as error:
            raise SBAError(f"{path.name} cannot be read: {error.strerror}.") from error
        if is_settled(stamp, now):
            with suppress(SBAError), self.cache.in_use():  # a full cache only costs time
                self.cache.put(key, digest.encode())
        return digest

    def _is(self, path: Path, identity: FileIdentity) -> bool:
        with suppress(OSError, SBAError):  # one unreadable file does not hide the others
            likely = path.is_file() and identity.tail in ("", tail_of(path))
            return likely and self.sha256(path) == identity.sha256
        return False

    def matching(self, identity: FileIdentity) -> Path | None:
        return next((path for path in self.files() if self._is(path, identity)), None)

    def find(self, name: str, identity: FileIdentity | None = None) -> Path:
        """Find an adapter's file. With an identity, the name only says where to look first."""
        named = self.named(name)
        if named and (identity is None or self.sha256(named) == identity.sha256):
            return named
        if identity and (moved := self.matching(identity)):
            return moved
        problem = (
            f"The file named {name} here is not the one that this workflow was made with."
            if named
            else f"There is no adapter named {name[:300]}."
        )
        wanted = [f"SHA-256: {identity.sha256}"] if identity else []
        wanted += [f"Source: {identity.source}"] if identity and identity.source else []
        remedy = "Drop the file on the canvas, or put it in ComfyUI's models/sba folder."
        raise SBAError("\n".join([f"{problem} {remedy}", *wanted]))
