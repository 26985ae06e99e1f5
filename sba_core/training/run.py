"""A whole training run, from a dataset to saved files. Run again, it goes on where it stopped."""

import math
import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import load, save

from ..adapter import lock
from ..adapter.stacked import UNetAdapter
from ..data.dataset import Dataset
from ..errors import SBAError, is_out_of_memory
from ..progress import TRAINING, Listener, Progress, ignore, say
from ..settings import TrainSettings, WatchSettings
from .backbone import Backbone
from .encoding import encoded
from .fitting import fitted
from .identity import fingerprint
from .locking import lock_text
from .loop import Trainer
from .metadata import describe_run
from .numerics import nan_remedy
from .order import mean_batch_size
from .planner import Plan
from .previews import Previews
from .recipe import Source, recipe_of, with_steps
from .record import Record
from .run_folder import RunFolder
from .samples import Encoded
from .state_layout import belongs
from .team import SOLO, Team
from .validation import Validator, hold_out

_SAVE_SECONDS, _SAVE_SHARE = 60, 0.005  # unless an interval is set: this often, at this cost
_OUT_OF_MEMORY = (
    "The card ran out of memory. Close other programs that use it, or set checkpointing to on."
)


@dataclass(frozen=True)
class Outcome:
    adapter: UNetAdapter
    path: Path
    best: Path  # `path` itself when the last step was the best
    losses: list[float]
    validation: dict[int, float]  # by step
    previews: Image.Image
    curve: Image.Image
    summary: str
    notes: list[str]  # what the listener was told before the first step


class Run:
    def __init__(
        self,
        backbone: Backbone,
        start: UNetAdapter,
        dataset: Source,
        settings: TrainSettings,
        output: Path,
        validation: Dataset | None = None,
        watch: WatchSettings | None = None,
        name: str = "",
        workflow: Mapping[str, str] | None = None,
        team: Team = SOLO,
    ) -> None:
        """Trains a copy of `start`. `name` is `output`'s stem, less any number added to it.

        A team's run is that of one process with all their batches in one.
        """
        start.check_fits(backbone.unet)
        self._team = team
        settings = replace(settings, batch_size=settings.batch_size * team.size)
        self._notes: list[str] = []
        if validation is None and settings.hold_out and isinstance(dataset, Dataset):
            dataset, validation = hold_out(dataset)
            if validation:
                names = ", ".join(example.name for example in validation.examples)
                self._notes.append(f"Held out to validate on: {names}.")
        self._backbone, self._start = backbone, start.copy()
        self._dataset, self._held_out = dataset, validation
        self._settings = settings = with_steps(settings, dataset)
        self._watch = watch or WatchSettings()
        recipe = recipe_of(backbone, self._start, dataset, validation, settings)
        team.agree(recipe | {"validate_every": self._watch.validate_every})
        self.folder = RunFolder(output, name or output.stem, recipe)
        metadata = describe_run(backbone, start, dataset, settings) | {"sba_run": self.folder.key}
        on = "held-out pictures" if validation else "some training pictures"
        self._record = Record(self.folder, self._start, settings, on, metadata, workflow or {})

        self._listener: Listener = ignore
        self._plan: Plan | None = None
        self._pace: list[float] = []  # each step's seconds, since the run last began
        self._overhead = 0.0  # seconds of validating and saving
        self._save_at = math.inf

    @torch.inference_mode(False)
    def train(self, listener: Listener = ignore) -> Outcome:
        """No file is overwritten. A run that is cancelled or fails is saved, and then raises."""
        self._listener, record = listener, self._record
        with self.folder.opened(self._disk_needed()), ExitStack() as held:
            ours = partial(belongs, self._start, self._settings)
            record.restore(self._shared(self.folder.latest_state(ours)))
            objective = self._backbone.schedule.describe()
            self._notes += self.folder.notes
            self._notes.append(f"Training for {self._settings.steps} steps, with {objective}.")
            self._notes += [f"Resuming from step {record.done}"] * bool(record.done)
            if (size := self._team.size) > 1:
                self._notes.append(
                    f"{size} processes share batches of {self._settings.batch_size}."
                )
            for note in self._notes:
                say(listener, note)
            try:
                return self._finish(self._fit(held))
            except SBAError as error:
                raise SBAError(" ".join([str(error), *self._rescue(failed=True)])) from error
            except BaseException as error:
                saved = self._rescue(failed=isinstance(error, Exception))
                if is_out_of_memory(error):
                    raise SBAError(" ".join([_OUT_OF_MEMORY, *saved])) from error
                say(listener, " ".join(saved))
                raise

    def assist(self, listener: Listener = ignore) -> None:
        """What the rest of a team does while its leader calls `train`. Nothing is written."""
        self._listener = listener
        self._record.restore(self._shared({}))
        with ExitStack() as held:
            data, validator = self._encode(held)
            with self._trainer(data, validator) as trainer:
                self._train_until(self._settings.steps, trainer, validator)

    def _shared(self, saved: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return load(self._team.told(save(saved))) if self._team.size > 1 else saved

    def _disk_needed(self) -> int:
        """Two states, and the adapters."""
        settings, every = self._settings, self._watch.keep_every
        in_a_state = 2.1 + bool(settings.ema) + 2 * (settings.optimizer == "adamw")
        files = 2 + (settings.steps - self.folder.saved_step) // (every or math.inf)
        return round(sum(p.nbytes for p in self._start.parameters()) * (2 * in_a_state + files))

    def _rescue(self, failed: bool) -> list[str]:
        said = self._record.rescue(failed) if self._pace and self._record.state else []
        step = self.folder.saved_step
        return said + [f"The same run continues from step {step}."] * bool(step)

    def _note(self, text: str) -> None:
        self._notes.append(text)
        say(self._listener, text)

    def _encode(self, held: ExitStack) -> tuple[Encoded, Validator]:
        backbone, settings, how = self._backbone, self._settings, (self._listener, self._team)
        draws = settings.steps * settings.accumulation * settings.batch_size
        data = unseen = held.enter_context(encoded(backbone, self._dataset, draws, *how))
        if self._held_out:
            unseen = held.enter_context(encoded(backbone, self._held_out.plain(), 1, *how))
        for note in dict.fromkeys([*data.left_out, *unseen.left_out]):
            self._note(note)
        size = mean_batch_size(data, settings.batch_size)
        return data, Validator(backbone, unseen.items, settings, size, use_all=unseen is not data)

    def _fit(self, held: ExitStack) -> Previews:
        settings, listener, record = self._settings, self._listener, self._record
        data, validator = self._encode(held)
        self._lock(listener)
        record.previews = Previews(self._backbone, data, self._watch, settings.steps, self.folder)

        # Previews come from the model as it samples, so training stands down for them. It takes up
        # again from its state, just as a resumed run does.
        record.previews.paint(record.done, record.adapter, listener)
        while not (self._plan and record.done == settings.steps):
            with self._trainer(data, validator) as trainer:
                self._train_until(
                    record.previews.next_after(len(trainer.losses)), trainer, validator
                )
            record.previews.paint(record.done, record.adapter, listener)
        return record.previews

    def _lock(self, listener: Listener) -> None:
        """Training itself is unlocked, so that an open lock gives just what was trained."""
        metadata, source = self._record.metadata, self._dataset
        if not (self._watch.lock_to_trigger and (trigger := metadata["sba_trigger"])):
            return
        store = source.store if isinstance(source, Dataset) else None
        if text := lock_text(self._backbone, trigger, store, listener):
            metadata[lock.KEY] = text
            self._note(f"Locked to {trigger!r}: prompts without it, previews too, are not changed.")
        else:
            self._note(
                f"Not locked: the text encoders do not set {trigger!r} apart well enough. The "
                "adapter will act on every prompt. A rarer trigger may lock."
            )

    @contextmanager
    def _trainer(self, data: Encoded, validator: Validator) -> Iterator[Trainer]:
        """It holds the record's state, and gives it back unless it is caught half changed."""
        backbone, record, adapter = self._backbone, self._record, self._start.copy()
        settings, listener, team = self._settings, self._listener, self._team
        if self._plan:  # the free memory may have changed, but the numbers must not
            settings = replace(settings, precision="8" if self._plan.eight_bit else "16")
            listener = ignore
        fitting = fitted(backbone, adapter, data, settings, listener, team.size, validator)
        with fitting as (plan, backward):
            if not self._plan:
                self._plan, self._save_at = plan, time.perf_counter() + _SAVE_SECONDS
                self._note(plan.describe(settings))
                record.metadata["sba_base_model_id"] = fingerprint(backbone.unet)
            trainer = Trainer(backbone, adapter, data, settings, backward, record.state, team)
            record.state = {}
            try:
                yield trainer
            finally:
                if trainer.whole:
                    record.state = trainer.state()

    def _train_until(self, stop: int, trainer: Trainer, validator: Validator) -> None:
        self._look(trainer, validator)
        self._report(trainer.losses)
        while len(trainer.losses) < stop:
            started, loss = time.perf_counter(), trainer.step()
            self._pace.append(time.perf_counter() - started)
            self._report(trainer.losses, loss)
            self._look(trainer, validator)
            if self._team.leads:
                self._save_if_due(trainer)

    def _report(self, losses: list[float], loss: float | None = None) -> None:
        steps, validation = self._settings.steps, self._record.validation
        self._listener(
            Progress(TRAINING, len(losses), steps, loss, losses=losses, validation=validation)
        )

    def _look(self, trainer: Trainer, validator: Validator) -> None:
        """Validate, log and keep a copy, where due and not done before a stop."""
        done, last = len(trainer.losses), self._settings.steps
        record, watch = self._record, self._watch
        due = done == last or done % (watch.validate_every or validator.interval) == 0
        if due and done not in record.validation:
            started = time.perf_counter()
            with trainer.averaged():
                loss = validator.loss(self._listener, self._team)
            if not math.isfinite(loss):
                remedy = nan_remedy("Lower the learning rate", self._backbone.dtype)
                raise SBAError(f"The validation loss is not a number at step {done}. {remedy}")
            if done and record.is_best(loss):
                record.best = trainer.result()
            record.validation[done] = loss
            self._overhead += time.perf_counter() - started
            say(self._listener, f"Step {done}: the loss on {record.validated_on} is {loss:.4f}")
        if not self._team.leads:
            return
        record.log.catch_up(trainer.losses, record.validation)
        if watch.keep_every and 0 < done < last and done % watch.keep_every == 0:
            record.keep(record.adapter(trainer.result()), done, f"_step_{done}")

    def _save_if_due(self, trainer: Trainer) -> None:
        done, every, started = len(trainer.losses), self._watch.save_every, time.perf_counter()
        timely = started > self._save_at
        if done < self._settings.steps and (done % every == 0 if every else timely):
            self._record.save(trainer.state())
            if timely:
                self._record.draw(trainer.losses)
            self._overhead += (seconds := time.perf_counter() - started)
            if timely:
                self._save_at = started + max(_SAVE_SECONDS, seconds / _SAVE_SHARE)

    def _finish(self, previews: Previews) -> Outcome:
        record = self._record
        last, step, validation = record.done, record.best_step, record.validation
        pictures, adapter = (previews.sheet(), record.draw(record.losses)), record.adapter()
        # The last file comes last: once it is there, the run counts as finished.
        best = record.keep(record.adapter(record.best), step, "_best") if step != last else None
        path = record.keep(adapter, last)
        self.folder.drop_states()

        lines = [f"Saved {path.name}", f"Steps: {last}"]
        if self._pace:
            share = self._overhead / (self._overhead + sum(self._pace))
            lines[1] += f", at {statistics.median(self._pace):.3g} s each"
            lines[1] += f". Validating and saving took {share:.1%} of the time"
        lines += [
            f"Loss on {record.validated_on}: {validation[0]:.4f} before, "
            f"{validation[last]:.4f} after",
            f"The best was {validation[step]:.4f} at step {step}, saved as {best.name}"
            if best
            else "The last step was also the best",
            f"Every step's loss is in {self.folder.path.name}/{record.log.path.name}",
        ]
        said = "\n".join(lines), self._notes
        return Outcome(adapter, path, best or path, record.losses, validation, *pictures, *said)
