"""The disk cache: checksummed entries under keys that say what they were made from."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from blake3 import blake3
from filelock import FileLock, Timeout

from ..errors import SBAError
from ..files import PARTIAL, atomic_write, discard

DEFAULT_GB = 20
CLOCK_TICK = 2_000_000_000  # nanoseconds; FAT's is the coarsest
_VERSION = 1  # raise it when the same inputs would give another entry, and all are redone
_ENTRY, _LEASE = ".sba-entry", ".sba-lease"
_CHECKSUM = 32


def key_of(*parts: object) -> str:
    """Hash strings, numbers and tuples of them. Run states hold these, so it must not change."""
    return blake3(ascii(parts).encode()).hexdigest(20)


def _checksum(key: str, data: bytes) -> bytes:
    return blake3(f"{_VERSION} {key}".encode()).update(data).digest(_CHECKSUM)


class DiskCache:
    """Bytes by key. Past its limit it drops the least recently used, but none that a run needs."""

    def __init__(self, default: Path | None = None) -> None:
        """Take the folder and the limit from the environment, never from a workflow."""
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sba")
        self.folder = Path(os.environ.get("SBA_CACHE_DIR") or default or home).expanduser()
        try:
            self._limit = round(float(os.environ.get("SBA_CACHE_GB") or DEFAULT_GB) * 1e9)
        except (ValueError, OverflowError):
            raise SBAError("SBA_CACHE_GB must be a number of gigabytes, such as 20.") from None
        self._written = 0  # bytes since the last trim

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep every process from dropping an entry that is read or written within the `with`."""
        lease = FileLock(self.folder / f"{time.time_ns()}.{uuid4().hex}{_LEASE}")
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            lease.acquire()
        except OSError as error:
            raise self._unwritable(error) from error
        try:
            yield
        finally:
            lease.release()
            with suppress(OSError):  # the folder may have been deleted, and the run is done
                Path(lease.lock_file).unlink(missing_ok=True)
                if self._written:
                    self._trim()

    def has(self, key: str) -> bool:
        """Whether the entry exists. It is not read, so it may yet be found damaged."""
        return (self.folder / (key + _ENTRY)).exists()

    def get(self, key: str) -> bytes | None:
        """Return the entry, or None if it is missing or damaged."""
        path = self.folder / (key + _ENTRY)
        try:
            os.utime(path)
            with path.open("rb", buffering=0) as file:
                checksum, data = file.read(_CHECKSUM), file.readall()
        except OSError:
            return None
        return data if checksum == _checksum(key, data) else None

    def put(self, key: str, data: bytes) -> None:
        try:
            atomic_write(self.folder / (key + _ENTRY), _checksum(key, data), data, durable=False)
        except OSError as error:
            if self.get(key) is None:  # Windows refuses to replace what another run is reading
                raise self._unwritable(error) from error
        self._written += len(data)
        if self._written > max(self._limit // 10, 10**8):
            self._trim()

    def _unwritable(self, error: OSError) -> SBAError:
        return SBAError(
            f"Cannot write the cache in {self.folder}: {error.strerror}. Make room there, or set "
            "the environment variable SBA_CACHE_DIR to another folder."
        )

    def _needed_since(self) -> float:
        """Return when the oldest run that is still alive began."""
        alive = []
        for lease in self.folder.glob(f"*{_LEASE}"):
            try:
                with FileLock(lease, timeout=0):
                    pass
                discard(lease)
            except Timeout:
                alive.append(int(lease.name.partition(".")[0]) - CLOCK_TICK)
        return min(alive, default=float("inf"))

    def _trim(self) -> None:
        self._written, needed_since, entries = 0, self._needed_since(), []
        for entry in os.scandir(self.folder):
            if entry.name.endswith((_ENTRY, PARTIAL)):  # the folder may hold others' files
                with suppress(FileNotFoundError):
                    stat = entry.stat()
                    entries.append((stat.st_mtime_ns, stat.st_size, entry.path))
        excess = sum(size for _, size, _ in entries) - self._limit
        for used, size, path in sorted(entries):
            if excess <= 0 or used >= needed_since:
                break
            if discard(Path(path)):
                excess -= size
