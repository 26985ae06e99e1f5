"""The checks of `train`'s arguments that need no torch, so that a mistake is told at once."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..data.listing import check_outside
from ..diffusers.finding import check_model
from ..errors import SBAError
from ..files import check_writable, exists_already
from ..settings import MAX_BATCH, TRAINING_GROUPS, TrainSettings
from .run_folder import LONGEST_ENDING, STATE_SUFFIX

PathLike = str | os.PathLike[str]
PATHS = (str, os.PathLike)


def paths_in(dataset: object) -> list[Path]:
    """Return the one path or the several that a dataset is given as, if it is."""
    each = dataset if isinstance(dataset, (list, tuple)) else [dataset]
    return [Path(path) for path in each if isinstance(path, PATHS)]


def _may_be_this_runs(output: Path) -> bool:
    """Whether a run has written this file, or a run of its name is waiting to go on."""
    from ..adapter.file import read_metadata

    states = output.parent.glob(f"*/*{STATE_SUFFIX}")
    waiting = any(state.parent.name.startswith(output.stem) for state in states)
    return waiting or "sba_run" in read_metadata(output)


def check_arguments(
    model: object,
    output: Path,
    *,
    datasets: Iterable[object],
    values: Mapping[str, Any],
    rank: int,
    processes: int,
) -> None:
    """Refuse wrong settings, an output that is taken or unwritable, and a missing model."""
    for group in TRAINING_GROUPS:
        group.picked_from(values)
    if TrainSettings.picked_from(values).batch_size * processes > MAX_BATCH:
        raise SBAError(f"batch_size times the {processes} processes must be at most {MAX_BATCH}.")
    # The run's previews would join the dataset.
    check_outside([output], [path for dataset in datasets for path in paths_in(dataset)])
    if rank == 0:  # which alone writes
        if not os.path.lexists(output):
            check_writable(output, ".safetensors", ending=LONGEST_ENDING)
        elif output.suffix != ".safetensors" or not _may_be_this_runs(output):
            raise exists_already(output)
    if isinstance(model, PATHS):
        check_model(model)
