"""A run's files: its states and pictures in a folder of its own, and its adapters beside that."""

import errno
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from ..adapter.file import adapter_bytes, load_adapter
from ..adapter.stacked import UNetAdapter
from ..data.store import key_of
from ..errors import SBAError
from ..files import PARTIAL, discard, once_released, write_whole
from .recipe import Recipe, differences
from .state import SUFFIX, RunHeader, read_run_header, read_state, state_bytes

KEPT_RUNS = 5  # unfinished ones of a name, besides the current
_LOCK = ".lock"


class _Saved(NamedTuple):
    path: Path
    header: RunHeader

    @property
    def is_managed(self) -> bool:
        """False for a state that the user has put elsewhere. It is read, but never deleted."""
        return bool(re.search(r"_run_[0-9a-f]{8}$", self.path.parent.name))

    def delete(self) -> bool:
        """False if another program holds the file."""
        return not self.is_managed or discard(self.path)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Make room on that disk" if full else "Make it writable, or choose another output"
        raise SBAError(f"Cannot write in {folder}: {error.strerror}. {remedy}.") from error


def _wait_until_readable(state: Path) -> None:
    """A state that is only held must not be taken for a damaged one, and its run begun again."""
    try:
        once_released(lambda: state.open("rb").close())
    except PermissionError:
        raise SBAError(
            f"The saved run {state.parent.name}/{state.name} cannot be read. Close the program "
            "that holds it, or delete it to train from the start."
        ) from None
    except OSError:
        pass  # reading it will say what is wrong


class RunFolder:
    """Finds this run's latest state by what it holds, whatever it has been renamed to."""

    def __init__(self, output: Path, name: str, recipe: Recipe) -> None:
        self.name, self._recipe, self.notes = name, recipe, list[str]()
        self.key = key_of(name, sorted(recipe.items()))
        self._own: list[_Saved] = []  # oldest first
        self._others: dict[Path, list[_Saved]] = defaultdict(list)  # of its name, by folder
        for path in output.parent.glob(f"*/*{SUFFIX}"):
            if path.parent.name.startswith(name):
                _wait_until_readable(path)
            try:
                saved = _Saved(path, read_run_header(path))
            except SBAError as error:
                if path.parent.name.startswith(name):
                    self.notes.append(f"The saved run {path.parent.name}/{error}.")
                continue
            if saved.header.name == name:
                same = not differences(recipe, saved.header.recipe)
                (self._own if same else self._others[path.parent]).append(saved)
        self._own.sort(key=lambda saved: (saved.header.step, saved.is_managed))
        latest = self._own[-1] if self._own else None
        if latest and re.fullmatch(rf"{re.escape(name)}_[0-9]+", latest.header.stem):
            output = output.with_stem(latest.header.stem)  # the number that it began under
        self.output, self.path = output, output.with_name(f"{output.stem}_run_{self.key[:8]}")
        if latest and latest.is_managed:
            self.path = latest.path.parent

    @property
    def saved_step(self) -> int:
        return self._own[-1].header.step if self._own else 0

    @contextmanager
    def opened(self, bytes_needed: int) -> Iterator[None]:
        """Hold the folder against other processes."""
        lock = FileLock(self.path / _LOCK, timeout=0)
        with _writing(self.output.parent):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise SBAError(f"{self.name} is being trained by another program now.") from None
        try:
            with _writing(self.output.parent):
                for left_by_a_kill in self.path.glob(f".*{PARTIAL}"):
                    discard(left_by_a_kill)
                self._check_room(bytes_needed - sum(s.path.stat().st_size for s in self._own))
            yield
        finally:
            lock.release()
            with suppress(OSError):
                (self.path / _LOCK).unlink(missing_ok=True)
                self.path.rmdir()  # if nothing came of the run

    def _check_room(self, needed: int) -> None:
        # Tried, since Windows' permissions cannot be asked. Not with tempfile, which retries there.
        probe = self.output.with_name(f".{self.key}{PARTIAL}")
        write_whole(probe, durable=False, scratch=self.path)
        discard(probe)
        if (free := shutil.disk_usage(self.path).free) < needed:
            raise SBAError(
                f"This run needs {needed / 1e9:.2g} GB in {self.output.parent}, and "
                f"{free / 1e9:.2g} GB is free. Make room on that disk."
            )

    def latest_state(self, belongs: Callable[[Mapping[str, Tensor]], bool]) -> dict[str, Tensor]:
        """The newest that is whole, or nothing."""
        while self._own:
            try:
                if not belongs(state := read_state(path := self._own[-1].path)):
                    raise SBAError(f"{path.name} is damaged")
                return state
            except SBAError as error:
                self.notes.append(f"The saved run {self._own.pop().path.parent.name}/{error}.")
        if newest := self._other_runs()[-1:]:
            header = max((saved.header for saved in newest[0]), key=lambda header: header.step)
            self.notes.append(
                f"Starting a new run. The unfinished {header.stem}, at step {header.step}, differs "
                f"in: {', '.join(differences(self._recipe, header.recipe))}. It is kept, and "
                "continues if you change that back."
            )
        return {}

    def _other_runs(self) -> list[list[_Saved]]:
        """Oldest first."""
        there = ([s for s in run if s.path.exists()] for run in self._others.values())
        return sorted(filter(None, there), key=lambda run: max(s.path.stat().st_mtime for s in run))

    def write(self, name: str, data: bytes) -> None:
        """A picture. On Windows, one that a viewer holds open stays as it was."""
        with _writing(self.path), suppress(PermissionError):
            write_whole(self.path / name, data, durable=False)

    def save_state(self, step: int, tensors: Mapping[str, Tensor]) -> None:
        """The state before it stays too, in case this one is found damaged."""
        header = RunHeader(self.name, self.output.stem, step, self._recipe)
        path = self.path / f"step_{step}{SUFFIX}"
        with _writing(self.path):
            # First, as the disk may be nearly full. One that is held goes at a later save.
            self._own[:-1] = [saved for saved in self._own[:-1] if not saved.delete()]
            write_whole(path, state_bytes(header, tensors))
            self._own = [
                *(saved for saved in self._own if saved.path != path),
                _Saved(path, header),
            ]
            for run in self._other_runs()[:-KEPT_RUNS]:
                for saved in run:
                    saved.delete()

    def drop_states(self) -> None:
        with suppress(OSError):  # the adapter is saved, and that is what counts
            for saved in self._own:
                saved.delete()
            for damaged in self.path.glob(f"*{SUFFIX}"):
                discard(damaged)
        self._own = []

    def keep(self, adapter: UNetAdapter, ending: str, metadata: Mapping[str, str]) -> Path:
        """Save an adapter under a free name, unless an earlier try of the run has just done so."""
        stem = self.output.stem + ending
        paths = (self.output.with_stem(f"{stem}_{n}" if n > 1 else stem) for n in count(1))
        path = next(path for path in paths if not path.exists() or _holds(path, adapter))
        if not path.exists():
            with _writing(path.parent):
                write_whole(path, adapter_bytes(adapter, metadata), scratch=self.path)
        return path


def _holds(path: Path, adapter: UNetAdapter) -> bool:
    try:
        other = load_adapter(path)
    except SBAError:
        return False
    same_run = other.metadata.get("sba_run") == adapter.metadata["sba_run"]
    return same_run and all(map(torch.equal, other.parameters(), adapter.parameters()))
