"""What a run has come to so far, and turning that into its files."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from PIL import Image

from ..adapter.stacked import UNetAdapter
from ..errors import SBAError
from ..settings import TrainSettings
from .curve import loss_curve
from .loop import Tensors, prefixed, result_of, under
from .loss_log import LossLog
from .metadata import describe_file
from .previews import Previews, png
from .run_folder import RunFolder


class Record:
    def __init__(
        self,
        folder: RunFolder,
        start: UNetAdapter,
        settings: TrainSettings,
        validated_on: str,
        metadata: dict[str, str],
        workflow: Mapping[str, str],
    ) -> None:
        """`workflow` is metadata for the files alone: it does not travel on with the adapter."""
        self._folder, self._start, self._workflow = folder, start, workflow
        self._steps, self.log = settings.steps, LossLog(folder.path / "loss.csv", settings)
        self.validated_on, self.metadata = validated_on, metadata
        self.state: Tensors = {}  # the trainer's, whenever it is not at work
        self.validation: dict[int, float] = {}  # by step
        self.best: Tensors = {}  # the weights at `best_step`
        self.previews: Previews | None = None

    @property
    def losses(self) -> list[float]:
        return self.state["losses"].tolist() if self.state else []

    @property
    def done(self) -> int:
        return len(self.state.get("losses", ()))

    @property
    def best_step(self) -> int:
        """0 until a trained step has been validated."""
        return min(filter(None, self.validation), key=self.validation.__getitem__, default=0)

    def is_best(self, loss: float) -> bool:
        return loss < (self.validation[self.best_step] if self.best_step else math.inf)

    def restore(self, saved: Tensors) -> None:
        self.state, self.best = under("trainer", saved), under("best", saved)
        if saved:
            self.validation = {int(step): loss for step, loss in saved["validation"].tolist()}

    def save(self, state: Tensors) -> None:
        done = len(state["losses"])
        if not all(weights.isfinite().all() for weights in under("weights", state).values()):
            raise SBAError(f"The weights are not numbers at step {done}. Lower the learning rate.")
        validation = torch.tensor(list(self.validation.items()), dtype=torch.float64).view(-1, 2)
        tensors = prefixed("trainer", state) | prefixed("best", self.best)
        self._folder.save_state(done, tensors | {"validation": validation})

    def draw(self, losses: list[float]) -> Image.Image:
        curve = loss_curve(losses, self.validation, self._steps, self.validated_on)
        self._folder.write("loss.png", png(curve))
        return curve

    def adapter(self, weights: Tensors | None = None) -> UNetAdapter:
        """By default the latest. It is folded as in a file, so that both give the same pixels."""
        (adapter := self._start.copy()).load_state_dict(weights or result_of(self.state))
        adapter.metadata = self.metadata
        return adapter.copy()

    def keep(self, adapter: UNetAdapter, step: int, ending: str = "") -> Path:
        preview = self.previews.latest() if self.previews else None
        adapter.metadata = self.metadata | describe_file(self._folder.name, step, preview)
        return self._folder.keep(adapter, ending, self._workflow)

    def rescue(self, failed: bool) -> list[str]:
        """Save all there is of a run that has stopped, and say what was saved."""
        done, best, said = self.done, self.best_step, []
        self.log.catch_up(self.losses, self.validation)
        try:
            self.save(self.state)
            path = self.keep(self.adapter(), done, f"_stopped_at_{done}")
            said.append(f"The adapter so far is {path.name}.")
            if failed and 0 < best < done:  # it may never finish
                path = self.keep(self.adapter(self.best), best, f"_best_at_{best}")
                said.append(f"The best so far is {path.name}.")
            self.draw(self.losses)
        except SBAError as error:
            said.append(f"Saving step {done} failed: {error}")
        return said
