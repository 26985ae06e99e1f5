"""A Job: the checked inputs of one training run, which do not change while it runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ..adapter.stacked import UNetAdapter
from ..data.dataset import Dataset
from ..errors import SBAError
from ..model.backbone import Backbone
from ..progress import Listener, log
from ..settings import MAX_STEPS, TrainSettings, WatchSettings
from .batches import batches_in_epochs
from .distributed import ProcessGroup
from .resume_key import ResumeKey, digest_of, resume_key_of
from .samples import TrainingData

_PREVIEW_ROUNDS = 4  # after the base model's, unless an interval is set


def with_steps(settings: TrainSettings, dataset: TrainingData, epochs: int = 0) -> TrainSettings:
    """Choose `steps` if it is 0, from `epochs` or else from the number of pictures.

    Without `epochs`, more pictures get more steps, and each is seen less often.
    """
    if settings.steps:
        return settings
    if epochs:
        batches = batches_in_epochs(dataset, settings.batch_size, epochs)
        if (steps := math.ceil(batches / settings.accumulation)) > MAX_STEPS:
            raise SBAError(
                f"{epochs:,} epochs are {steps:,} steps, and {MAX_STEPS:,} is the most. "
                "Lower epochs."
            )
        return replace(settings, steps=steps)
    pictures = len(dataset.examples if isinstance(dataset, Dataset) else dataset)
    views = max(400 * math.sqrt(pictures), 2 * pictures)
    if isinstance(dataset, Dataset) and dataset.regularisation:
        views *= 2
    at_once = min(settings.batch_size, pictures) * settings.accumulation
    return replace(settings, steps=10 * math.ceil(views / at_once / 10))


@dataclass(frozen=True, kw_only=True)
class Job:
    backbone: Backbone
    adapter: UNetAdapter  # the starting point, which is not changed
    dataset: TrainingData
    validation: Dataset | None
    settings: TrainSettings  # with `steps` chosen, and all the processes' batches as one
    watch: WatchSettings
    output: Path
    name: str  # the output's stem, less any number added to it
    workflow: Mapping[str, str]  # metadata for the files alone
    group: ProcessGroup
    listener: Listener
    notes: list[str] = field(default_factory=list)

    @cached_property
    def resume_key(self) -> ResumeKey:
        return resume_key_of(
            self.backbone,
            self.adapter,
            self.settings,
            dataset=self.dataset,
            validation=self.validation,
        )

    @cached_property
    def digest(self) -> str:
        return digest_of(self.name, self.resume_key)

    @property
    def validated_on(self) -> str:
        return "held-out pictures" if self.validation else "some training pictures"

    @property
    def preview_interval(self) -> int:
        """Without prompts there is one preview at the end, for the thumbnail."""
        if not self.watch.prompts:
            return self.settings.steps
        return self.watch.preview_every or math.ceil(self.settings.steps / _PREVIEW_ROUNDS)

    def is_previewed(self, step: int) -> bool:
        return step == self.settings.steps or (step > 0 and step % self.preview_interval == 0)

    def is_kept(self, step: int) -> bool:
        """Whether this step, on the way to the last, gets a file."""
        asked = self.watch.keep_every and step % self.watch.keep_every == 0
        return 0 < step < self.settings.steps and bool(asked or self.is_previewed(step))

    def note(self, text: str) -> None:
        """Tell the user now, and again in the result."""
        self.notes.append(text)
        log(self.listener, text)
