"""How long jobs report. A listener cancels a job by raising."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    phase: str
    done: int
    total: int
    loss: float | None = None


Listener = Callable[[Progress], None]


def ignore(_: Progress) -> None:
    """The listener for callers who want no reports."""
