"""Progress and cancel on a node."""

import time
from typing import Any

import comfy.model_management
import comfy.utils
from server import PromptServer
from tqdm import tqdm

from ...sba_core.progress import Progress


class NodeProgress:
    """A listener that moves the running node's bar and, given its id, writes a line on it."""

    def __init__(self, text_on: str | None = None) -> None:
        self._node = text_on
        self._phase = ""
        self._bar: Any = None
        self._started = self._written = 0.0

    def __call__(self, progress: Progress) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        now, done, total = time.monotonic(), progress.done, progress.total
        if progress.phase != self._phase:
            self._phase, self._started, self._written = progress.phase, now, 0.0
            self._bar = comfy.utils.ProgressBar(total)
        self._bar.update_absolute(done)
        if self._node is None or (now - self._written < 1 and done < total):
            return
        self._written = now
        line = f"{progress.phase}: {done}/{total}"
        if progress.loss is not None:
            left = tqdm.format_interval((now - self._started) / done * (total - done))
            line += f", loss {progress.loss:.4f}, {left} left"
        PromptServer.instance.send_progress_text(line, self._node)
