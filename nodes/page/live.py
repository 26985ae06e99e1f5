"""What SBA Train's panel shows. The server keeps it, so that a reloaded page can ask again."""

import math
import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
import psutil
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...sba_core.errors import SBAError
from ...sba_core.progress import Event, Message, PreviewsReady, Progress, TrainingProgress
from ...sba_core.training.reports import binned, smoothed
from ..host.progress import NodeProgress

EVENT = "sba.run"
_POINTS = 120  # of a curve, however long the run
_SECONDS = 0.25  # between two messages about steps
_KEPT_RUNS, _KEPT_NOTES = 32, 30

runs: dict[tuple[str, str], dict[str, Any]] = {}  # the latest message, by workflow and node


def _points(values: Mapping[int, float]) -> list[tuple[int, float]]:
    """Return at most `_POINTS` of a curve's points, all finite, as JSON has no NaN."""
    finite = [(step, round(value, 6)) for step, value in values.items() if math.isfinite(value)]
    if len(finite) <= _POINTS:
        return finite
    return [finite[index * (len(finite) - 1) // (_POINTS - 1)] for index in range(_POINTS)]


def _memory() -> dict[str, Any]:
    """Report the memory held. That in use falls between two steps, and would mislead."""
    device = comfy.model_management.get_torch_device()
    total, used = comfy.model_management.get_total_memory(device, torch_total_too=True)
    if shared := device.type in ("cpu", "mps"):
        used = psutil.Process().memory_info().rss
    return {"used": used, "total": total, "kind": "RAM" if shared else "VRAM"}


def _viewable(prompt: str, path: Path) -> dict[str, str]:
    subfolder = path.parent.relative_to(folder_paths.get_output_directory()).as_posix()
    return {"prompt": prompt, "filename": path.name, "subfolder": subfolder}


class LiveRun(NodeProgress):
    def __init__(self, hidden: Any) -> None:
        super().__init__()
        workflow = (hidden.extra_pnginfo or {}).get("workflow") or {}
        self._key = str(workflow.get("id", "")), str(hidden.unique_id)
        self._job = get_executing_context().prompt_id
        self._state, self._phase = "running", Progress("Starting", 0, 0)
        self._notes: deque[str] = deque(maxlen=_KEPT_NOTES)
        self._steps = 0
        self._losses: Sequence[float] = ()
        self._validation: Mapping[int, float] = {}
        self._previews: dict[str, Any] | None = None
        self._gaps: deque[float] = deque(maxlen=50)  # the latest steps' seconds
        self._first: tuple[float, int] | None = None  # when a step first ended, and which
        self._stepped = self._due = 0.0
        self._send()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Message):  # first, as a cancelled run has its last words to say
            self._notes.append(event.text)
        super().__call__(event)
        now, urgent = time.monotonic(), isinstance(event, Message | PreviewsReady)
        if isinstance(event, Progress):
            urgent, self._phase = event.phase != self._phase.phase, event
        if isinstance(event, TrainingProgress):
            self._take_step(event, now)
        if isinstance(event, PreviewsReady):
            files = [_viewable(prompt, path) for prompt, path in event.files.items()]
            self._previews = {"step": event.step, "files": files}
        if urgent or now > self._due:
            self._send()

    def _take_step(self, event: TrainingProgress, now: float) -> None:
        self._steps, self._losses, self._validation = event.total, event.losses, event.validation
        if event.loss is not None:
            self._gaps.append(now - self._stepped)
            self._first = self._first or (now, event.done)
        self._stepped = now

    def _seconds_left(self) -> float | None:
        """Estimate the time left at the pace so far, previews and validation included."""
        done = len(self._losses)
        if self._first is None or done == self._first[1]:
            return None
        return (self._stepped - self._first[0]) / (done - self._first[1]) * (self._steps - done)

    def _send(self) -> dict[str, Any]:
        means = binned(self._losses, _POINTS)
        message = {
            "workflow": self._key[0],
            "node": self._key[1],
            "job": self._job,
            "state": self._state,
            "phase": {key: getattr(self._phase, key) for key in ("phase", "done", "total")},
            "step": len(self._losses),
            "steps": self._steps,
            "seconds_a_step": statistics.median(self._gaps) if self._gaps else None,
            "seconds_left": self._seconds_left(),
            "memory": _memory(),
            "loss": _points(means),
            "smoothed": _points(smoothed(means)),
            "validation": _points(self._validation),
            "previews": self._previews,
            "notes": list(self._notes),
        }
        runs.pop(self._key, None)
        runs[self._key] = message
        if len(runs) > _KEPT_RUNS:
            del runs[next(iter(runs))]
        self._due = time.monotonic() + _SECONDS
        PromptServer.instance.send_sync(EVENT, message)
        return message

    def finish(
        self, report: str, losses: Sequence[float], validation: Mapping[int, float]
    ) -> dict[str, Any]:
        self._steps, self._losses, self._validation = len(losses), losses, validation
        self._state, self._notes = "finished", deque([report])
        return self._send()

    def __exit__(self, *details: object) -> None:
        super().__exit__()
        if error := details[1]:
            cancelled = isinstance(error, comfy.model_management.InterruptProcessingException)
            self._state = "stopped" if cancelled else "failed"
            if isinstance(error, SBAError):
                self._notes.append(str(error))
            self._send()
