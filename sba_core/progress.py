"""How long jobs report. A listener cancels a job by raising."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

TRAINING = "Training"


@dataclass(frozen=True)
class Progress:
    phase: str = ""  # none: whatever is under way goes on
    done: int = 0
    total: int = 0
    loss: float | None = None
    note: str = ""  # something that the user should keep seeing
    picture: Any = None  # a PIL image of the run so far


Listener = Callable[[Progress], None]


def ignore(_: Progress) -> None:
    """The listener for callers who want no reports."""


def say(listener: Listener, note: str = "") -> None:
    """Even with nothing to say, this gives the listener its chance to cancel."""
    listener(Progress(note=note))


class ConsoleBars:
    """A listener that draws one bar for each phase. Use it in a `with` block."""

    def __init__(self) -> None:
        self.phase, self._note = "", ""
        self._bar: Any = tqdm(disable=True)

    def __call__(self, progress: Progress) -> None:
        if progress.note:
            self._note = progress.note
            tqdm.write(progress.note, file=sys.stdout)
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

    @property
    def line(self) -> str:
        """The latest bar in words, and the latest note."""
        words = {"bar_format": "{desc}: {n}/{total}, {remaining} left{postfix}"}
        bar = tqdm.format_meter(**{**self._bar.format_dict, **words}) if self._bar.total else ""
        return f"{bar}\n{self._note}".strip()

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
