"""The Checkpointer: finding, loading, saving and pruning a run's states."""

import re
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load, save

from ..errors import SBAError
from ..files import discard, numbered, retry_while_held
from .job import Job
from .resume_key import differences
from .run_folder import STATE_SUFFIX, RunFolder, folder_name
from .state_dict import InvalidStateError, unprefixed
from .state_file import RunHeader, read_run_header, read_state, state_bytes
from .trainer import Trainer

KEPT_RUNS = 5  # unfinished ones of a name, besides the current
_SAVE_SECONDS, _SAVE_SHARE = 60, 0.005  # unless an interval is set: this often, at this cost


class _Checkpoint(NamedTuple):
    path: Path
    header: RunHeader

    @property
    def in_own_folder(self) -> bool:
        return self.path.parent.name == self.header.folder

    def delete(self) -> bool:
        """Delete it, unless the user has copied or renamed it. Return False if it is held."""
        as_written = re.fullmatch(rf"step_{self.header.step}(_\d+)?", self.path.stem)
        return discard(self.path) if self.in_own_folder and as_written else True


def _wait_until_readable(state: Path) -> None:
    """Wait for a state that another program holds, so that it is not taken for a damaged one."""
    try:
        retry_while_held(lambda: state.open("rb").close())
    except PermissionError:
        raise SBAError(
            f"The saved run {state.parent.name}/{state.name} cannot be read. Close the program "
            "that holds it, or delete it to train from the start."
        ) from None
    except OSError:
        pass  # reading it will say what is wrong


class Checkpointer:
    """Knows a run's states by what they hold, in any folder beside its output, under any name."""

    def __init__(self, job: Job) -> None:
        self._job, self._due = job, time.monotonic() + _SAVE_SECONDS
        self._own: list[_Checkpoint] = []  # oldest first
        self._others: dict[Path, list[_Checkpoint]] = defaultdict(list)  # of its name, by folder
        if job.group.is_main:
            self._find()

        self.output, self.first_steps = job.output, job.settings.steps
        latest = self._own[-1] if self._own else None
        if latest and re.fullmatch(rf"{re.escape(job.name)}_[0-9]+", latest.header.stem):
            self.output = job.output.with_stem(latest.header.stem)  # the number it began under
        path = job.output.with_name(folder_name(self.output.stem, job.digest))
        if latest:
            self.first_steps = latest.header.first_steps
            path = latest.path.parent if latest.in_own_folder else path
        self.first_steps = int(job.group.broadcast(str(self.first_steps).encode()))
        self.folder = RunFolder(path, job.note, read_only=not job.group.is_main)

    def _find(self) -> None:
        job = self._job
        for path in job.output.parent.glob(f"*/*{STATE_SUFFIX}"):
            likely_ours = path.parent.name.startswith(job.name)
            if likely_ours:
                _wait_until_readable(path)
            try:
                found = _Checkpoint(path, read_run_header(path))
            except SBAError as error:
                if likely_ours:
                    job.note(f"The saved run {path.parent.name}/{error}. It is kept.")
                continue
            if found.header.name == job.name:
                same = not differences(job.resume_key, found.header.resume_key)
                (self._own if same else self._others[path.parent]).append(found)
        self._own.sort(key=lambda found: (found.header.step, found.in_own_folder))

    @property
    def saved_step(self) -> int:
        """The step of the latest state, or 0 if there is none."""
        return self._own[-1].header.step if self._own else 0

    def load(self, trainer: Trainer) -> None:
        """Load the latest sound state, in every process. An unsound one is named and left alone."""
        while self._own:
            path = self._own[-1].path
            try:
                trainer.load_state_dict(read_state(path))
                break
            except SBAError as error:
                fault = f"{path.name} is damaged" if isinstance(error, InvalidStateError) else error
                self._job.note(f"The saved run {path.parent.name}/{fault}. It is kept.")
                self._own.pop()
        if self._job.group.size > 1:
            trainer.load_state_dict(load(self._job.group.broadcast(save(trainer.state_dict()))))
        if trainer.step:
            self._job.note(f"Resuming from step {trainer.step}")
        elif others := self._other_runs():
            header = max((found.header for found in others[-1]), key=lambda header: header.step)
            changed = ", ".join(differences(self._job.resume_key, header.resume_key))
            self._job.note(
                f"Starting a new run. The unfinished {header.stem}, at step {header.step}, differs "
                f"in: {changed}. It is kept, and continues if you change that back."
            )

    def is_due(self, step: int) -> bool:
        if step in (0, self.saved_step, self._job.settings.steps):
            return False
        every = self._job.watch.save_every
        return step % every == 0 if every else time.monotonic() > self._due

    def save(self, trainer: Trainer) -> None:
        """Write the trainer's state. The one before it stays too, in case this one gets damaged."""
        job, started, state = self._job, time.monotonic(), trainer.snapshot()
        if not all(t.isfinite().all() for t in unprefixed("trainer.weights", state).values()):
            step = trainer.step
            raise SBAError(f"The weights are not numbers at step {step}. Lower the learning rate.")
        if self.folder.read_only:
            return
        header = RunHeader(
            name=job.name,
            stem=self.output.stem,
            step=trainer.step,
            resume_key=job.resume_key,
            folder=self.folder.path.name,
            first_steps=self.first_steps,
        )
        # Deleted first, as the disk may be nearly full. One that is held goes at a later save.
        self._own = [found for found in self._own if found.path.exists()]
        self._own[:-1] = [found for found in self._own[:-1] if not found.delete()]
        names = numbered(self.folder.path / f"step_{trainer.step}{STATE_SUFFIX}")
        own = [found.path for found in self._own]
        path = next(path for path in names if path in own or not path.exists())
        with self.folder.optional("the state that a stopped run continues from"):
            self.folder.write(path, state_bytes(header, state), overwrite=True)
            self._own = [found for found in self._own if found.path != path]
            self._own.append(_Checkpoint(path, header))
        for run in self._other_runs()[:-KEPT_RUNS]:
            for found in run:
                found.delete()
        self._due = started + max(_SAVE_SECONDS, (time.monotonic() - started) / _SAVE_SHARE)

    def delete_states(self) -> None:
        """Delete this run's own states, once it has finished."""
        while self._own:
            self._own.pop().delete()

    def _other_runs(self) -> list[list[_Checkpoint]]:
        """Return the states of each other unfinished run of this name, the oldest run first."""
        runs = ([found for found in run if found.path.exists()] for run in self._others.values())
        return sorted(filter(None, runs), key=lambda run: max(f.path.stat().st_mtime for f in run))
