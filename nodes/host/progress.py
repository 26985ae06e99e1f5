"""Progress and cancel on a node, and in ComfyUI's console."""

import time
from typing import Any

import comfy.model_management
import comfy.utils
from server import PromptServer

from ...sba_core.progress import ConsoleBars, Progress


class NodeProgress(ConsoleBars):
    """A listener that also moves the running node's bar and, given its id, writes a line on it."""

    def __init__(self, text_on: str | None = None) -> None:
        super().__init__()
        self._node, self._written = text_on, 0.0
        self._node_bar: Any = None

    def __call__(self, progress: Progress) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if progress.phase != self.phase:
            self._node_bar = comfy.utils.ProgressBar(progress.total)
        super().__call__(progress)
        self._node_bar.update_absolute(progress.done)
        now = time.monotonic()
        if self._node and (now - self._written > 1 or progress.done == progress.total):
            self._written = now
            PromptServer.instance.send_progress_text(self.line, self._node)
