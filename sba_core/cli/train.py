"""`sba train`, in one process or in each of several."""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path

from ..errors import SBAError
from ..progress import say
from ..settings import MAX_BATCH, AdapterSettings, DatasetSettings, TrainSettings, WatchSettings
from .commands import check_outside, check_suffix, model_loader, taken, with_recipe
from .console import progress


def _place_in_team() -> tuple[int, int]:
    """The rank and the number of processes, as torchrun and accelerate set them."""
    rank, size = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "1")
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise SBAError(f"The environment's RANK {rank!r} does not go with WORLD_SIZE {size!r}.")
    return int(rank), int(size)


def _run_behind(output: Path) -> str:
    """The key of the run that wrote it, and empty if it is not there. Any other file is refused."""
    if not output.exists():  # the usual case, in which a mistake is told without waiting for torch
        return ""
    from ..adapter.file import load_adapter

    try:
        return load_adapter(output).metadata["sba_run"] or "another"
    except (SBAError, KeyError):
        raise taken(output) from None


def train(given: argparse.Namespace) -> None:
    rank, size = _place_in_team()
    args = with_recipe(given, ("model", "dataset", "output"), size)
    values, output, leads = vars(args), args.output, rank == 0
    settings, shape = TrainSettings.picked_from(values), AdapterSettings.picked_from(values)
    watch, prepared = WatchSettings.picked_from(values), DatasetSettings.picked_from(values)
    if settings.batch_size * size > MAX_BATCH:
        raise SBAError(f"batch_size times the {size} processes must be at most {MAX_BATCH}.")
    check_suffix(output, ".safetensors")
    load_model = model_loader(args)
    # Its previews would join the dataset.
    check_outside([output], [args.dataset, args.regularisation, args.validation])
    finished = _run_behind(output) if leads else ""

    from ..data.folder import read_dataset
    from ..data.report import describe

    with progress(shown=leads) as listener, ExitStack() as held:
        dataset = read_dataset(args.dataset, prepared, listener, args.regularisation)
        say(listener, describe(dataset))
        validation = args.validation and read_dataset(args.validation, prepared, listener)
        if validation:
            say(listener, f"Held out:\n{describe(validation)}")

        from ..adapter.file import load_adapter
        from ..adapter.stacked import UNetAdapter
        from ..training.run import Run
        from ..training.team import joined

        team = held.enter_context(joined(rank, size))
        adapter = args.adapter and load_adapter(args.adapter)
        backbone = load_model()
        adapter = adapter or UNetAdapter.create(backbone.unet, shape, settings.seed)
        run = Run(backbone, adapter, dataset, settings, output, validation, watch, team=team)
        if finished not in ("", run.folder.key):
            raise taken(output)
        if team.told(finished.encode()):
            if leads:
                run.folder.drop_states()
            say(listener, f"{output.name} is the finished result of this same run.")
        elif leads:
            print(run.train(listener).summary)
        else:
            run.assist(listener)
