"""A whole training run, from a dataset to a saved file."""

import json
import logging
import statistics
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path

import torch

from ..adapter.attachment import Attachment
from ..adapter.file import save_adapter
from ..adapter.stacked import UNetAdapter
from ..data.folder import Dataset
from ..errors import SBAError
from ..progress import TRAINING, Listener, Progress, ignore
from ..settings import TrainSettings
from . import loop
from .backbone import Backbone
from .cache import Cache, encode
from .checkpointing import checkpointed

logger = logging.getLogger("sba")


@dataclass
class Outcome:
    adapter: UNetAdapter
    path: Path
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)  # before and after training

    @property
    def seconds_per_step(self) -> float:
        return statistics.median(self.step_seconds)

    def describe(self) -> str:
        pace = self.seconds_per_step
        lines = [f"Saved {self.path.name}", f"Steps: {len(self.losses)}, at {pace:.3g} s each"]
        if self.validation:
            lines.append("Held-out loss: {:.4f} before, {:.4f} after".format(*self.validation))
        return "\n".join(lines)


def check_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name).close()
    except OSError as error:
        raise SBAError(f"Cannot write {path}: {error.strerror}. Choose another output.") from error


def _unused(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}_{n}") if n > 1 else path for n in count(1))
    return next(name for name in names if not name.exists())


@torch.inference_mode(False)
def train(
    backbone: Backbone,
    start: UNetAdapter,
    dataset: Dataset,
    settings: TrainSettings,
    output: Path,
    validation: Dataset | None = None,
    listener: Listener = ignore,
    metadata: Mapping[str, str] | None = None,
) -> Outcome:
    """Train a copy of `start`, and save it to `output` with `metadata`. No file is overwritten.

    A run that is cancelled or fails saves its last whole step beside `output`, then raises.
    """
    start.check_fits(backbone.unet)
    check_writable(output)
    outcome = Outcome(start.copy(), output)
    adapter = outcome.adapter

    def save(path: Path) -> Path:
        recipe = {**asdict(settings), "resolution": dataset.settings.resolution}
        adapter.metadata = {
            "sba_trigger": dataset.settings.trigger.strip()
            or start.metadata.get("sba_trigger", ""),
            "sba_base_model": backbone.name,
            "sba_recipe": json.dumps(recipe),
            "sba_steps": str(len(outcome.losses)),
        }
        save_adapter(adapter, path := _unused(path), metadata)
        return path

    try:
        held_out = validation.examples if validation else ()
        cache = encode(backbone, dataset.examples + held_out, listener)
        _fit(backbone, outcome, cache, len(dataset.examples), settings, listener)
    except BaseException as error:
        if outcome.losses and adapter.is_finite():
            kept = save(output.with_stem(f"{output.stem}_stopped_at_{len(outcome.losses)}"))
            logger.warning("Training stopped. The adapter so far is saved as %s", kept)
        if isinstance(error, torch.OutOfMemoryError):
            raise SBAError(
                "The card ran out of memory. Turn checkpointing on, or lower the batch size or "
                "the dataset's resolution."
            ) from error
        raise
    outcome.path = save(output)
    outcome.adapter = adapter.copy()  # folded as in the file, so that both give the same pixels
    return outcome


def _fit(
    backbone: Backbone,
    outcome: Outcome,
    encoded: Cache,
    trained: int,
    settings: TrainSettings,
    listener: Listener,
) -> None:
    """Train on the first `trained` samples, and validate on the rest."""
    cache, held_out = (
        Cache(encoded.samples[:trained], encoded.empty_text),
        encoded.samples[trained:],
    )
    adapter = outcome.adapter

    def validate() -> None:
        if held_out:
            listener(Progress("Validating", 0, 1))
            outcome.validation.append(loop.validation_loss(backbone, held_out))
            listener(Progress("Validating", 1, 1))

    try:
        with backbone.denoising(), Attachment(adapter.to(backbone.device), backbone.unet):
            adapter.centre_gates(loop.mean_gate_input(backbone, cache))
            validate()
            listener(Progress(TRAINING, 0, settings.steps))
            blocks = backbone.unet.blocks if settings.checkpointing == "on" else ()
            with (
                checkpointed(blocks),
                closing(loop.steps(backbone, adapter, cache, settings)) as run,
            ):
                started = time.perf_counter()
                for done, loss in enumerate(run, 1):
                    outcome.losses.append(loss)
                    outcome.step_seconds.append(time.perf_counter() - started)
                    started = time.perf_counter()
                    listener(Progress(TRAINING, done, settings.steps, loss))
            validate()
    finally:
        adapter.zero_grad()
        adapter.cpu()
