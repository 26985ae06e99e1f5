"""Where a run writes: its adapters, and beside them a folder for its states, charts and previews.

Only the adapter that a run ends with must be written. Any other file that fails costs a warning,
and none may take the room that the adapter needs.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import SBAError
from ..files import PARTIAL, WriteError, atomic_write, discard, explaining_errors

LONGEST_ENDING = "_stopped_at_1000000_99"  # that a run adds to its output's stem
STATE_SUFFIX = ".sba-run"
_LOCK = ".lock"


def folder_name(stem: str, digest: str) -> str:
    return f"{stem}_run_{digest[:8]}"


class RunFolder:
    def __init__(self, path: Path, warn: Callable[[str], None], read_only: bool = False) -> None:
        """A worker of a process group has a `read_only` one, in which nothing is written."""
        self.path, self.read_only = path, read_only
        self._warn, self._warned = warn, set[str]()
        self._reserved = 0  # bytes of the disk that are kept free for the last adapter

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other processes, and clear away what a kill has left in it."""
        if self.read_only:
            yield
            return
        lock = FileLock(self.path / _LOCK, timeout=0)
        with explaining_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise SBAError("This run is being trained by another program now.") from None
        try:
            for unfinished in self.path.glob(f".*{PARTIAL}"):
                discard(unfinished)
            yield
        finally:
            with suppress(OSError):
                lock.release()
                (self.path / _LOCK).unlink(missing_ok=True)
                self.path.rmdir()  # if nothing came of the run

    def reserve(self, adapter_bytes: int, *, spare: int, wanted: int) -> None:
        """Keep room for the adapter and `spare`, or refuse. Warn if less than `wanted` is free."""
        if self.read_only:
            return
        if (free := shutil.disk_usage(self.path).free) < adapter_bytes:
            raise SBAError(
                f"The adapter needs {adapter_bytes / 1e9:.2g} GB in {self.path.parent}, and "
                f"{free / 1e9:.2g} GB is free. Make room on that disk."
            )
        if free < wanted:
            self._warn(
                f"Warning: this run would write about {wanted / 1e9:.2g} GB, and {free / 1e9:.2g} "
                "GB is free. The adapter will be saved, but not every state and kept step."
            )
        self._reserved = adapter_bytes + spare

    def release_reserve(self) -> None:
        self._reserved = 0

    def write(
        self, path: Path, data: bytes, *, durable: bool = True, overwrite: bool = False
    ) -> None:
        """Write a file in this folder or beside it, making again any folder that was deleted."""
        if self.read_only:
            return
        with explaining_errors(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            if self._reserved and shutil.disk_usage(path.parent).free - len(data) < self._reserved:
                raise WriteError(f"The room left in {path.parent} is kept for the adapter.")
            write = partial(atomic_write, path, data, durable=durable, overwrite=overwrite)
            try:
                write(scratch=self.path)  # from where a kill's partial file is cleared away
            except OSError:
                if path.parent == self.path:
                    raise
                write()  # an adapter does not need the run's folder

    @contextmanager
    def optional(self, what: str) -> Iterator[None]:
        """Turn a failure to write into a warning, which is given once for each `what`."""
        try:
            yield
        except WriteError as error:
            if what not in self._warned:
                self._warned.add(what)
                self._warn(f"Warning: {what} could not be saved. {error}")

    def write_picture(self, name: str, data: bytes) -> None:
        with self.optional("a preview or chart"):
            self.write(self.path / name, data, durable=False, overwrite=True)
