"""How long jobs report. A listener cancels a job by raising."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

TRAINING = "Training"


class Painted(NamedTuple):
    step: int
    files: Mapping[str, Path]  # by prompt


@dataclass(frozen=True)
class Progress:
    phase: str = ""  # none: whatever is under way goes on
    done: int = 0
    total: int = 0
    loss: float | None = None
    note: str = ""  # something that the user should keep seeing
    losses: Sequence[float] = ()  # while training: every step's so far, from before a stop too
    validation: Mapping[int, float] | None = None  # by step
    previews: Painted | None = None  # the latest


Listener = Callable[[Progress], None]


def ignore(_: Progress) -> None:
    """The listener for callers who want no reports."""


def say(listener: Listener, note: str = "") -> None:
    """Even with nothing to say, this gives the listener its chance to cancel."""
    listener(Progress(note=note))


class ConsoleBars:
    """A listener that draws one bar for each phase. Use it in a `with` block."""

    def __init__(self) -> None:
        self.phase = ""
        self._bar: Any = tqdm(disable=True)

    def __call__(self, progress: Progress) -> None:
        if progress.note:
            page = (
                sys.stdout.encoding or "utf-8"
            )  # on Windows, one that may lack a trigger's letters
            tqdm.write(progress.note.encode(page, "backslashreplace").decode(page), file=sys.stdout)
            sys.stdout.flush()
        if not progress.phase:
            return
        if progress.phase != self.phase:
            self._bar.close()
            self.phase = progress.phase
            self._bar = tqdm(desc=progress.phase, total=progress.total, initial=progress.done)
        if progress.loss is not None:
            self._bar.set_postfix(loss=f"{progress.loss:.4f}", refresh=False)
        self._bar.update(progress.done - self._bar.n)
        if progress.done == progress.total:
            self._bar.close()
            self.phase = ""

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
