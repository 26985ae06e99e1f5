"""A whole training run, from a dataset to saved files. Run again, it goes on where it stopped."""

import math
import statistics
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ..adapter.stacked import UNetAdapter
from ..data.dataset import Dataset
from ..errors import SBAError
from ..progress import TRAINING, Listener, Progress, ignore, say
from ..settings import TrainSettings, WatchSettings
from .backbone import Backbone
from .curve import loss_curve
from .encoding import encoded
from .fitting import fitted
from .identity import fingerprint
from .loop import Tensors, Trainer, prefixed, result_of, under
from .metadata import describe_file, describe_run
from .order import mean_batch_size
from .previews import Previews, png
from .recipe import Source, recipe_of, with_steps
from .run_folder import RunFolder
from .samples import Encoded
from .validation import Validator, hold_out

_SAVE_SECONDS, _SAVE_SHARE = 60, 0.005  # unless an interval is set: this often, at this cost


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
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Trains a copy of `start`. `name` is `output`'s stem, less any number added to it."""
        start.check_fits(backbone.unet)
        self._notes: list[str] = []
        if validation is None and settings.hold_out and isinstance(dataset, Dataset):
            dataset, validation = hold_out(dataset)
            if validation:
                names = ", ".join(example.name for example in validation.examples)
                self._notes.append(f"Held out to validate on: {names}.")
        self._backbone, self._start, self._name = backbone, start.copy(), name or output.stem
        self._dataset, self._held_out = dataset, validation
        self._validated_on = "held-out pictures" if validation else "some training pictures"
        self._settings, self._watch = with_steps(settings, dataset), watch or WatchSettings()
        recipe = recipe_of(backbone, self._start, dataset, validation, self._settings)
        self.folder = RunFolder(output, self._name, recipe)
        self._metadata = describe_run(backbone, start, dataset, self._settings)
        self._metadata["sba_run"] = self.folder.key
        self._extra_metadata = metadata or {}

        self._state: Tensors = {}  # the trainer's, whenever it is not at work
        self._validation: dict[int, float] = {}
        self._best: Tensors = {}
        self._previews: Previews | None = None
        self._listener: Listener = ignore
        self._pace: list[float] = []  # each step's seconds, since the run last began
        self._overhead = 0.0  # seconds of validating and saving
        self._save_at = math.inf

    @torch.inference_mode(False)
    def train(self, listener: Listener = ignore) -> Outcome:
        """No file is overwritten. A run that is cancelled or fails is saved, and then raises."""
        self._listener = listener
        with self.folder.opened(self._disk_needed()) as saved, ExitStack() as held:
            self._restore(saved)
            try:
                return self._finish(self._fit(held))
            except BaseException as error:
                kept = self._rescue(failed=isinstance(error, Exception))
                if isinstance(error, torch.OutOfMemoryError):
                    raise SBAError(
                        "The card ran out of memory. Close other programs that use it, or set "
                        f"checkpointing to on and precision to 8. {kept}".strip()
                    ) from error
                if isinstance(error, SBAError):
                    raise SBAError(f"{error} {kept}".strip()) from error
                say(listener, kept)
                raise

    @property
    def _done(self) -> int:
        return len(self._state.get("losses", ()))

    def _disk_needed(self) -> int:
        """Two states, and the adapters."""
        settings, every = self._settings, self._watch.keep_every
        in_a_state = 2.1 + bool(settings.ema) + 2 * (settings.optimizer == "adamw")
        files = 2 + (settings.steps - self.folder.saved_step) // (every or math.inf)
        return round(sum(p.nbytes for p in self._start.parameters()) * (2 * in_a_state + files))

    def _restore(self, saved: dict[str, Tensor]) -> None:
        self._state, self._best = under("trainer", saved), under("best", saved)
        if saved:
            self._validation = {int(step): loss for step, loss in saved["validation"].tolist()}
        saved.clear()
        said = f"{self._settings.steps} steps, with {self._backbone.schedule.describe()}."
        resuming = [f"Resuming from step {self._done}"] * bool(self._done)
        self._notes += [*self.folder.notes, f"Training for {said}", *resuming]
        for note in self._notes:
            say(self._listener, note)

    def _note(self, text: str) -> None:
        self._notes.append(text)
        say(self._listener, text)

    def _fit(self, held: ExitStack) -> Previews:
        backbone, settings, listener = self._backbone, self._settings, self._listener
        draws = settings.steps * settings.accumulation * settings.batch_size
        data = unseen = held.enter_context(encoded(backbone, self._dataset, draws, listener))
        if self._held_out:
            unseen = held.enter_context(encoded(backbone, self._held_out.plain(), 1, listener))
        for note in dict.fromkeys([*data.left_out, *unseen.left_out]):
            self._note(note)
        size = mean_batch_size(data, settings.batch_size)
        validator = Validator(backbone, unseen.items, settings, size, use_all=unseen is not data)
        previews = self._previews = Previews(
            backbone, data, self._watch, settings.steps, self.folder
        )

        # Previews come from the model as it samples, so training stands down for them. It takes up
        # again from its state, just as a resumed run does.
        def paint() -> None:
            previews.paint(self._done, lambda: self._adapter(result_of(self._state)), listener)

        paint()
        while True:
            self._train_until(previews.next_after(self._done), data, validator)
            paint()
            if self._done == settings.steps:
                return previews

    def _train_until(self, stop: int, data: Encoded, validator: Validator) -> None:
        backbone, settings, adapter = self._backbone, self._settings, self._start.copy()
        first = "sba_base_model_id" not in self._metadata
        with fitted(backbone, adapter, data, settings, self._listener if first else ignore) as (
            plan,
            backward,
        ):
            if first:
                self._note(plan.describe(settings))
                self._metadata["sba_base_model_id"] = fingerprint(backbone.unet)
                self._settings = replace(settings, precision="8" if plan.eight_bit else "16")
                self._save_at = time.perf_counter() + _SAVE_SECONDS
            trainer = Trainer(backbone, adapter, data, settings, backward, self._state)
            self._state = {}
            try:
                self._look(trainer, validator)
                self._listener(Progress(TRAINING, len(trainer.losses), settings.steps))
                while len(trainer.losses) < stop:
                    started, loss = time.perf_counter(), trainer.step()
                    self._pace.append(time.perf_counter() - started)
                    self._listener(Progress(TRAINING, len(trainer.losses), settings.steps, loss))
                    self._look(trainer, validator)
                    self._save_if_due(trainer)
            finally:
                if trainer.whole:
                    self._state = trainer.state()

    def _look(self, trainer: Trainer, validator: Validator) -> None:
        """Validate and keep a copy, where due and not done before a stop."""
        done, last, watch = len(trainer.losses), self._settings.steps, self._watch
        due = done == last or done % (watch.validate_every or validator.interval) == 0
        if due and done not in self._validation:
            started = time.perf_counter()
            with trainer.averaged():
                loss = validator.loss(self._listener)
            if not math.isfinite(loss):
                raise SBAError(
                    f"The validation loss is not a number at step {done}. "
                    "Lower the learning rate, or load the model in bf16 instead of fp16."
                )
            if done and loss < self._validation.get(self._best_step, math.inf):
                self._best = trainer.result()
            self._validation[done] = loss
            self._overhead += time.perf_counter() - started
            say(self._listener, f"Step {done}: the loss on {self._validated_on} is {loss:.4f}")
        if watch.keep_every and 0 < done < last and done % watch.keep_every == 0:
            self._keep(trainer.result(), done, f"_step_{done}")

    @property
    def _best_step(self) -> int:
        """-1 while no trained step has been validated."""
        return min(filter(None, self._validation), key=self._validation.__getitem__, default=-1)

    def _save_if_due(self, trainer: Trainer) -> None:
        done, every, started = len(trainer.losses), self._watch.save_every, time.perf_counter()
        if done < self._settings.steps and (
            done % every == 0 if every else started > self._save_at
        ):
            self._save(trainer.state())
            curve = None if every else self._draw(trainer.losses)
            self._overhead += (seconds := time.perf_counter() - started)
            self._save_at = time.perf_counter() + max(_SAVE_SECONDS, seconds / _SAVE_SHARE)
            if not self._watch.prompts:
                self._listener(Progress(picture=curve))

    def _save(self, state: Tensors) -> None:
        done = len(state["losses"])
        if not all(weights.isfinite().all() for weights in under("weights", state).values()):
            raise SBAError(f"The weights are not numbers at step {done}. Lower the learning rate.")
        validation = torch.tensor(list(self._validation.items()), dtype=torch.float64).view(-1, 2)
        tensors = prefixed("trainer", state) | prefixed("best", self._best)
        self.folder.save_state(done, tensors | {"validation": validation})

    def _draw(self, losses: list[float]) -> Image.Image:
        curve = loss_curve(losses, self._validation, self._settings.steps, self._validated_on)
        self.folder.write("loss.png", png(curve))
        return curve

    def _adapter(self, weights: Tensors) -> UNetAdapter:
        """Folded as in a file, so that both give the same pixels."""
        (adapter := self._start.copy()).load_state_dict(weights)
        return adapter.copy()

    def _keep(self, weights: Tensors, step: int, ending: str) -> tuple[UNetAdapter, Path]:
        adapter, preview = (
            self._adapter(weights),
            self._previews.latest() if self._previews else None,
        )
        adapter.metadata = self._metadata | describe_file(self._name, step, preview)
        return adapter, self.folder.keep(adapter, ending, self._extra_metadata)

    def _rescue(self, failed: bool) -> str:
        """Save the last whole step, and say what there is to go on from."""
        said = []
        if self._done > self.folder.saved_step or (self._done and self._pace):
            try:
                self._save(self._state)
                path = self._keep(result_of(self._state), self._done, f"_stopped_at_{self._done}")[
                    1
                ]
                said.append(f"The adapter so far is {path.name}.")
                if failed and 0 < (best := self._best_step) < self._done:  # it may never finish
                    path = self._keep(self._best, best, f"_best_at_{best}")[1]
                    said.append(f"The best so far is {path.name}.")
                self._draw(self._state["losses"].tolist())
            except SBAError as error:
                said.append(f"Saving step {self._done} failed: {error}")
        if step := self.folder.saved_step:
            said.append(f"The same run continues from step {step}.")
        return " ".join(said)

    def _finish(self, previews: Previews) -> Outcome:
        last, best_step, losses = self._done, self._best_step, self._state["losses"].tolist()
        curve, sheet = self._draw(losses), previews.sheet()
        best = self._keep(self._best, best_step, "_best")[1] if best_step != last else None
        adapter, path = self._keep(result_of(self._state), last, "")
        self.folder.drop_states()

        pace = ""
        if self._pace:
            share = self._overhead / (self._overhead + sum(self._pace))
            pace = f", at {statistics.median(self._pace):.3g} s each"
            pace += f". Validating and saving took {share:.1%} of the time"
        before, after, least = (self._validation[step] for step in (0, last, best_step))
        lines = [f"Saved {path.name}", f"Steps: {last}{pace}"]
        lines.append(f"Loss on {self._validated_on}: {before:.4f} before, {after:.4f} after")
        lines.append(
            f"The best was {least:.4f} at step {best_step}, saved as {best.name}"
            if best
            else "The last step was also the best"
        )
        results = losses, self._validation, sheet, curve, "\n".join(lines)
        return Outcome(adapter, path, best or path, *results, self._notes)
