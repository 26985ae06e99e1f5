"""One trainer's turn: it sets itself up, takes some steps, and is torn down."""

import gc
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.inprocess import import_comfyui
from sba_core import SBAError

from .meters import Allocations, Operations, now
from .models import Case, Models


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    predicted_bytes: int | None = None
    operations: int | None = None
    note: str = ""
    failure: str = ""

    @property
    def median(self) -> float | None:
        return statistics.median(self.seconds) if self.seconds and not self.failure else None


class Turn:
    """A trainer calls `tick` before its first step and after each of its `steps` steps.

    Its first turn has one step more, which is watched for memory and operations, and not timed.
    """

    def __init__(self, models: Models, case: Case, timed_steps: int, result: Result) -> None:
        self.models, self.case, self.result = models, case, result
        self._watched = result.operations is None
        self.steps = timed_steps + self._watched
        self._watching, self._started = ExitStack(), 0.0
        # On a CPU the shared weights are used where they lie, so no allocation shows them.
        on_cpu = models.device.type == "cpu"
        self._operations = Operations(models.weights.values() if on_cpu else ())
        self._allocations = Allocations(models.device)

    def take(self, trainer: Callable[["Turn"], None]) -> None:
        try:
            with self._watching:
                if self._watched:
                    self._watching.enter_context(self._allocations)
                trainer(self)
        except torch.OutOfMemoryError:
            self.result.failure = "out of memory"
        except ModuleNotFoundError as error:
            self.result.failure = f"{error.name} is not installed"
        except SBAError as error:
            self.result.failure = str(error)
        management = import_comfyui().model_management
        management.unload_all_models()
        gc.collect()
        management.soft_empty_cache()

    def tick(self) -> None:
        if not self._started:
            if self._watched:
                self._watching.enter_context(self._operations)
        elif self._watched:
            self._watching.close()
            self._watched, self.result.operations = False, self._operations.count
            self.result.peak_bytes = self._allocations.peak + self._operations.bytes_read
        else:
            self.result.seconds.append(now(self.models.device) - self._started)
        self._started = now(self.models.device)


def plain_loop(
    turn: Turn,
    unet: Any,
    optimizer: torch.optim.Optimizer,
    *,
    warm_up: bool = False,
    graphed: bool = False,
) -> None:
    """A diffusers training script at its leanest: data on the device, and nothing read back.

    `graphed` records the whole step as a CUDA graph, which needs a capturable optimizer.
    """
    models = turn.models
    latents, context, pooled, sizes = (t.to(models.device) for t in models.inputs(turn.case))
    added = {"text_embeds": pooled, "time_ids": sizes}

    def step() -> None:
        noise = torch.randn_like(latents)
        t = torch.randint(1000, (len(latents),), device=models.device)
        noisy = (latents + noise).mul(0.5**0.5).to(models.dtype)
        predicted = unet(noisy, t, context, added_cond_kwargs=added).sample
        torch.nn.functional.mse_loss(predicted.float(), noise).backward()
        optimizer.step()
        optimizer.zero_grad()

    run = _recorded(step).replay if graphed else step
    if warm_up:
        run()
    turn.tick()
    for _ in range(turn.steps):
        run()
        turn.tick()


def _recorded(step: Callable[[], None]) -> torch.cuda.CUDAGraph:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph
