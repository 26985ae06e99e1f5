"""Progress and cancel on a node, and in ComfyUI's console."""

import comfy.model_management
import comfy.utils

from ...sba_core.progress import ConsoleBars, Event, Progress


class NodeProgress(ConsoleBars):
    """A listener that also moves the running node's bar."""

    def __init__(self) -> None:
        super().__init__()
        self._node_bar = comfy.utils.ProgressBar(1)

    def __call__(self, event: Event) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        super().__call__(event)
        if isinstance(event, Progress):
            self._node_bar.update_absolute(event.done, event.total)
