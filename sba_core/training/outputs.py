"""What a run hands to the user: its adapter files, its charts, and the result that names them."""

import json
import statistics
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image

from ..adapter import lock
from ..adapter.file import ORIGIN_KEY, adapter_bytes, load_adapter
from ..adapter.stacked import UNetAdapter
from ..drawing import png
from ..errors import SBAError
from ..files import numbered
from ..triggers import names_a_trigger
from .job import Job
from .metadata import describe_file, describe_run
from .previews import Previews
from .reports import LossLog, has_improved, loss_curve, verdict
from .run_folder import RunFolder
from .state_dict import StateDict
from .trainer import Trainer

_SPARE_BYTES, _LOG_BYTES = 2**16, 64  # for the thumbnail, and for a row of the log
_OTHER_COPIES = 6  # of the weights: the last, the best, and two in each of two states


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    adapter: UNetAdapter
    path: Path
    best: Path  # `path` itself, unless an earlier step was better
    losses: list[float]
    validation: dict[int, float]  # by step
    previews: Image.Image  # a sheet of step by prompt
    curve: Image.Image
    summary: str
    notes: list[str]  # what the user was told on the way, warnings included
    reused: bool = False  # whether the same run had finished before, so that nothing was trained


def _same_adapter(path: Path, adapter: UNetAdapter) -> bool:
    try:
        other = load_adapter(path)
    except SBAError:
        return False
    same = all(
        other.metadata.get(key) == adapter.metadata.get(key) for key in ("sba_run", lock.KEY)
    )
    return same and all(map(torch.equal, other.parameters(), adapter.parameters()))


class Outputs:
    def __init__(self, job: Job, folder: RunFolder, output: Path) -> None:
        """`output` is the job's, or the one that a resumed run began under."""
        self._job, self._folder, self._output = job, folder, output
        self.log = LossLog(folder, job.settings)
        self.metadata = describe_run(job) | {"sba_run": job.digest}

    def reserve_room(self, resumed_at: int) -> None:
        """Refuse a disk that is too full for the adapter, and keep other files out of its room."""
        job = self._job
        size = len(adapter_bytes(job.adapter, self.metadata | dict(job.workflow)))
        kept = sum(map(job.is_kept, range(resumed_at, job.settings.steps)))
        spare = _SPARE_BYTES + _LOG_BYTES * job.settings.steps
        self._folder.reserve(size, spare=spare, wanted=size * (kept + _OTHER_COPIES))

    def note_triggers(self) -> None:
        """Say what the files will be locked to, and point out preview prompts that lack it."""
        job, triggers = self._job, self.metadata["sba_trigger"]
        locked = lock.KEY in self.metadata
        if locked:
            job.note(f"Locked to {triggers!r}: prompts without it are not changed.")
        for prompt in (each.text for each in job.watch.prompts):
            if triggers and not names_a_trigger(prompt, triggers):
                result = "the base model" if locked else "little of what is learned"
                job.note(
                    f"The preview {prompt[:60]!r} lacks the trigger, so it will show {result}."
                )

    def adapter_with(self, weights: StateDict) -> UNetAdapter:
        """Return an adapter that is folded as in a file, so that both give the same pixels."""
        adapter = self._job.adapter.copy()
        adapter.load_state_dict(weights)
        adapter.metadata = self.metadata
        return adapter.copy()

    def save_adapter(
        self, adapter: UNetAdapter, step: int, ending: str, thumbnail: Image.Image | None
    ) -> Path:
        """Save under the first free name, unless an earlier try of the run has saved the same."""
        job = self._job
        adapter.metadata |= describe_file(job.name, step, thumbnail)
        origin = {"folder": self._folder.path.name, **asked_for(job)}
        data = adapter_bytes(adapter, {ORIGIN_KEY: json.dumps(origin), **job.workflow})
        names = numbered(self._output.with_stem(self._output.stem + ending))
        while True:
            with suppress(FileExistsError):
                if not (path := next(names)).exists():
                    self._folder.write(path, data)
                    return path
            if _same_adapter(path, adapter):
                return path

    def draw_curve(self, losses: list[float], validation: Mapping[int, float]) -> Image.Image:
        curve = loss_curve(losses, validation, self._job.settings.steps, self._job.validated_on)
        self._folder.write_picture("loss.png", png(curve))
        return curve

    def _save_copy(
        self, weights: StateDict, step: int, ending: str, thumbnail: Image.Image | None
    ) -> Path | None:
        """Save an adapter that the run can do without. Return None if that fails."""
        with self._folder.optional("a copy of the adapter"):
            return self.save_adapter(self.adapter_with(weights), step, ending, thumbnail)
        return None

    def save_step(self, trainer: Trainer, previews: Previews) -> None:
        step = trainer.step
        self._save_copy(trainer.weights(), step, f"_step_{step}", previews.thumbnail(step))

    def save_stopped(self, trainer: Trainer, previews: Previews) -> list[str]:
        """Save the adapter of a run that has stopped, and return what to tell the user."""
        self._folder.release_reserve()
        step, ending = trainer.step, f"_stopped_at_{trainer.step}"
        path = self._save_copy(trainer.weights(), step, ending, previews.thumbnail(step))
        return [f"The adapter so far is {path.name}."] if path else []

    def save_best_so_far(self, trainer: Trainer, previews: Previews) -> list[str]:
        """Save a stopped run's best step and its charts, as it may never finish."""
        best, path = trainer.best_step, None
        if best < trainer.step and has_improved(trainer.validation, best):
            ending = f"_best_at_{best}"
            path = self._save_copy(trainer.best_weights, best, ending, previews.thumbnail(best))
        self.log.catch_up(trainer.losses, trainer.validation)
        self.draw_curve(trainer.losses, trainer.validation)
        return [f"The best so far is {path.name}."] if path else []

    def finish(
        self, trainer: Trainer, previews: Previews, step_times: list[float], overhead: float
    ) -> TrainResult:
        """Save the best step and the last. The last comes last: with it, the run is finished."""
        job, last, best_step, best = self._job, trainer.step, trainer.best_step, None
        curve = self.draw_curve(trainer.losses, trainer.validation)
        if best_step != last and has_improved(trainer.validation, best_step):
            picture = previews.thumbnail(best_step, self.adapter_with(trainer.best_weights))
            best = self._save_copy(trainer.best_weights, best_step, "_best", picture)
        self._folder.release_reserve()
        adapter = self.adapter_with(trainer.weights())
        path = self.save_adapter(adapter, last, "", previews.thumbnail(last))

        steps = f"Steps: {last}"
        if step_times:
            steps += f", at {statistics.median(step_times):.3g} s each. Validating and saving took "
            steps += f"{overhead / (overhead + sum(step_times)):.1%} of the time"
        lines = [f"Saved {path.name}", steps, *verdict(job, trainer.validation, best)]
        if self.log.path.exists():
            lines.append(f"Every step's loss is in {self._folder.path.name}/{self.log.path.name}")
        return TrainResult(
            adapter=adapter,
            path=path,
            best=best or path,
            losses=trainer.losses,
            validation=trainer.validation,
            previews=previews.sheet(),
            curve=curve,
            summary="\n".join(lines),
            notes=job.notes,
        )


def asked_for(job: Job) -> dict[str, object]:
    """Return the settings that leave the resume key alone, yet only training can carry out."""
    return {
        "keep_every": job.watch.keep_every,
        "validate_every": job.watch.validate_every,
        "precision": "" if job.settings.precision == "auto" else job.settings.precision,
    }
