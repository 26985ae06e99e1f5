"""Letting a run save itself when ComfyUI is told to quit.

Nodes run in a daemon thread, which Ctrl-C or SIGTERM would end in the middle of a step.
"""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management
from server import PromptServer

_EXIT_SECONDS = 20
_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]


@contextmanager
def cancelling_before_exit() -> Iterator[None]:
    """Within the `with`, a first signal cancels the node, and takes its usual effect at the end.

    A second one takes effect at once. Handlers are set from the server's loop, in the main thread.
    """
    earlier: dict[int, Any] = {}
    received: list[int] = []

    def install() -> None:
        for number in _SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                earlier[number] = signal.signal(number, on_signal)

    def restore() -> None:
        while earlier:
            signal.signal(*earlier.popitem())

    def on_signal(number: int, _: Any) -> None:
        restore()
        received.append(number)
        comfy.model_management.interrupt_current_processing()

    def pass_on() -> None:
        restore()
        if received:
            signal.raise_signal(received[0])

    loop = PromptServer.instance.loop
    loop.call_soon_threadsafe(install)
    try:
        yield
    finally:
        loop.call_soon_threadsafe(pass_on)
        if received:  # or Python would quit with this thread inside torch, or in the next job
            time.sleep(_EXIT_SECONDS)
