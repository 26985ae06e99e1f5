"""A whole training run, from a dataset to a saved file."""

import json
import logging
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from uuid import uuid4

import torch

from ..adapter.file import save_adapter
from ..adapter.stacked import UNetAdapter
from ..data.dataset import Dataset
from ..errors import SBAError
from ..progress import TRAINING, Listener, Progress, ignore
from ..settings import TrainSettings
from . import loop
from .backbone import Backbone
from .encoding import encoded
from .fitting import fitted
from .samples import Encoded, Item, Sample
from .step import Backward

logger = logging.getLogger("sba")


@dataclass(frozen=True)
class Outcome:
    adapter: UNetAdapter
    path: Path
    losses: list[float]
    seconds_per_step: float  # the median
    validation: list[float]  # before and after training; empty without held-out pictures
    plan: str  # how it was fitted into memory
    left_out: Sequence[str]  # a sentence for each picture that went missing before it was encoded

    def describe(self) -> str:
        pace = self.seconds_per_step
        lines = [f"Saved {self.path.name}", f"Steps: {len(self.losses)}, at {pace:.3g} s each"]
        lines += [self.plan, *self.left_out]
        if self.validation:
            lines.append("Held-out loss: {:.4f} before, {:.4f} after".format(*self.validation))
        return "\n".join(lines)


def check_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Not tempfile, which on Windows retries a forbidden folder for hours.
        (probe := path.with_name(f"{path.name}.{uuid4().hex[:16]}")).touch()
        probe.unlink()
    except OSError as error:
        raise SBAError(f"Cannot write {path}: {error.strerror}. Choose another output.") from error


def _unused(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}_{n}") if n > 1 else path for n in count(1))
    return next(name for name in names if not name.exists())


@torch.inference_mode(False)
def train(
    backbone: Backbone,
    start: UNetAdapter,
    dataset: Dataset | Sequence[Sample],
    settings: TrainSettings,
    output: Path,
    validation: Dataset | None = None,
    listener: Listener = ignore,
    metadata: Mapping[str, str] | None = None,
) -> Outcome:
    """Train a copy of `start`, and save it to `output` with `metadata`. No file is overwritten.

    A run that is cancelled or fails saves its last good step beside `output`, then raises.
    """
    start.check_fits(backbone.unet)
    check_writable(output)
    run = _Run(backbone, start.copy(), settings, listener)

    def save(adapter: UNetAdapter, steps: int, path: Path) -> Path:
        prepared = asdict(dataset.settings) if isinstance(dataset, Dataset) else {}
        trigger = prepared.pop("trigger", "").strip() or start.metadata.get("sba_trigger", "")
        recipe = {**asdict(settings), **prepared}
        adapter.metadata = {
            "sba_trigger": trigger,
            "sba_base_model": backbone.name,
            "sba_recipe": json.dumps(recipe),
            "sba_steps": str(steps),
        }
        save_adapter(adapter, path := _unused(path), metadata)
        return path

    try:
        run.fit(dataset, validation)
    except BaseException as error:
        if (steps := len(run.losses)) and run.adapter.is_finite():
            kept = save(run.adapter, steps, output.with_stem(f"{output.stem}_stopped_at_{steps}"))
            logger.warning("Training stopped. The adapter so far is saved as %s", kept)
        if isinstance(error, torch.OutOfMemoryError):
            raise SBAError(
                "The card ran out of memory. Close other programs that use it, set checkpointing "
                "to on, or lower the dataset's resolution."
            ) from error
        raise
    adapter = run.adapter.copy()  # folded as in the file, so that both give the same pixels
    path = save(adapter, settings.steps, output)
    pace = statistics.median(run.seconds)
    return Outcome(adapter, path, run.losses, pace, run.validation, run.plan, run.left_out)


class _Run:
    """One adapter's training, and the record that is left if it stops early."""

    def __init__(
        self, backbone: Backbone, adapter: UNetAdapter, settings: TrainSettings, listener: Listener
    ) -> None:
        self._backbone, self._settings, self._listener = backbone, settings, listener
        self.adapter = adapter
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self.validation: list[float] = []
        self.plan = ""
        self.left_out: list[str] = []

    def fit(self, dataset: Dataset | Sequence[Sample], validation: Dataset | None) -> None:
        backbone, adapter, settings = self._backbone, self.adapter, self._settings
        with ExitStack() as held:

            def encode(source: Dataset | Sequence[Sample], draws: int) -> Encoded:
                data = held.enter_context(encoded(backbone, source, draws, self._listener))
                self.left_out += data.left_out
                return data

            data = encode(dataset, settings.steps * settings.accumulation * settings.batch_size)
            held_out = encode(validation.plain(), 1).items if validation else ()
            plan, backward = held.enter_context(
                fitted(backbone, adapter, data, settings, self._listener)
            )
            self.plan = plan.describe(settings)
            adapter.centre_gates(loop.mean_gate_input(backbone, data))
            self._validate(held_out)
            self._take_steps(data, backward)
            self._validate(held_out)

    def _take_steps(self, data: Encoded, backward: Backward) -> None:
        settings = self._settings
        self._listener(Progress(TRAINING, 0, settings.steps))
        with closing(loop.steps(self._backbone, self.adapter, data, settings, backward)) as steps:
            started = time.perf_counter()
            for done, loss in enumerate(steps, 1):
                self.losses.append(loss)
                self.seconds.append(time.perf_counter() - started)
                started = time.perf_counter()
                self._listener(Progress(TRAINING, done, settings.steps, loss))

    def _validate(self, items: Sequence[Item]) -> None:
        losses = []
        for loss in loop.validation_losses(self._backbone, items):
            losses.append(loss)
            self._listener(Progress("Validating", len(losses), len(items)))
        if losses:
            self.validation.append(statistics.fmean(losses))
