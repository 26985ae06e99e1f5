"""Progress and cancel on a node, and in ComfyUI's console."""

import time

import comfy.model_management
import comfy.utils
from server import PromptServer

from ...sba_core.progress import ConsoleBars, Progress

_PICTURE_SIDE = 1024


class NodeProgress(ConsoleBars):
    """A listener that also moves the running node's bar and, given its id, writes a line on it."""

    def __init__(self, text_on: str | None = None) -> None:
        super().__init__()
        self._node, self._written = text_on, 0.0
        self._node_bar = comfy.utils.ProgressBar(1)

    def __call__(self, progress: Progress) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        super().__call__(progress)
        if progress.phase:
            self._node_bar.update_absolute(progress.done, progress.total)
        if progress.picture:
            shown = ("JPEG", progress.picture, _PICTURE_SIDE)
            self._node_bar.update_absolute(self._node_bar.current, preview=shown)
        now, ended = time.monotonic(), progress.phase and progress.done == progress.total
        if self._node and (now - self._written > 1 or ended or progress.note):
            self._written = now
            PromptServer.instance.send_progress_text(self.line, self._node)
