"""Progress bars, and stopping between two steps."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..progress import ConsoleBars, Event, Listener, Progress, TrainingProgress


class Stopped(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        self.code = 128 + signal_number


@contextmanager
def progress(shown: bool = True) -> Iterator[Listener]:
    """Yield a listener with bars. In training, a first Ctrl-C or SIGTERM waits for the step."""
    bars, signals, raised, training = ConsoleBars(), list[int](), False, False

    def stop() -> None:
        nonlocal raised
        raised = True
        raise Stopped(signals[0])

    def on_signal(number: int, _: Any) -> None:
        signals.append(number)
        # A launcher follows Ctrl-C with SIGTERM, which must not break into the saving.
        if signals.count(signal.SIGINT) > 1 or not (training or raised):
            stop()

    def listener(event: Event) -> None:
        nonlocal training
        if isinstance(event, Progress):
            training = isinstance(event, TrainingProgress)
        if shown:
            bars(event)
        if signals and not raised:
            stop()

    with ExitStack() as undo, bars:
        for number in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.signal(number, on_signal))
        yield listener
