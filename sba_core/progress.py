"""The events that long jobs send to a listener. A listener cancels the job by raising."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm


@dataclass(frozen=True)
class Progress:
    """`done` of `total` parts of a phase are complete. `phase` is its name, for display."""

    phase: str
    done: int
    total: int


@dataclass(frozen=True)
class TrainingProgress(Progress):
    """Sent after each training step, and with no `loss` when the steps begin or go on."""

    loss: float | None
    losses: Sequence[float]  # of every step, from before a stop too
    validation: Mapping[int, float]  # by step


@dataclass(frozen=True)
class Message:
    """Text that the user should keep seeing."""

    text: str


@dataclass(frozen=True)
class PreviewsReady:
    """The latest round of previews."""

    step: int
    files: Mapping[str, Path]  # by line of preview_prompts


@dataclass(frozen=True)
class Heartbeat:
    """Gives the listener a chance to cancel."""


Event = Progress | Message | PreviewsReady | Heartbeat
Listener = Callable[[Event], None]


def ignore(_: Event) -> None:
    """The listener for callers who want no reports."""


def log(listener: Listener, text: str) -> None:
    listener(Message(text))


class ConsoleBars:
    """A listener that prints messages and draws a bar for each phase. Use it in a `with` block."""

    def __init__(self) -> None:
        self._bar_phase = ""
        self._bar: Any = tqdm(disable=True)

    def __call__(self, event: Event) -> None:
        with suppress(OSError):  # a closed pipe, or a log on a full disk, must not end a run
            self._show(event)

    def _show(self, event: Event) -> None:
        if isinstance(event, Message):
            encoding = sys.stdout.encoding or "utf-8"  # on Windows, it may lack a trigger's letters
            tqdm.write(event.text.encode(encoding, "backslashreplace").decode(encoding), sys.stdout)
            sys.stdout.flush()
        if not isinstance(event, Progress):
            return
        if event.phase != self._bar_phase:
            self._bar.close()
            self._bar_phase = event.phase
            self._bar = tqdm(desc=event.phase, total=event.total, initial=event.done)
        if isinstance(event, TrainingProgress) and event.loss is not None:
            self._bar.set_postfix(loss=f"{event.loss:.4f}", refresh=False)
        self._bar.update(event.done - self._bar.n)
        if event.done == event.total:
            self._bar.close()
            self._bar_phase = ""

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._bar.close()
