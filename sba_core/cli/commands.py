"""What each command does."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ..diffusers.finding import check_model
from ..errors import SBAError
from ..files import check_new, write_new
from ..progress import log
from ..settings import (
    TRAINING_SETTINGS,
    DatasetSettings,
    ExportSettings,
    InspectSettings,
    LockSettings,
    ModelSettings,
    SampleSettings,
    SteerSettings,
)
from .console import progress
from .recipes import read_recipe

if TYPE_CHECKING:
    from ..diffusers.backbone import DiffusersBackbone


def _tell_once(text: str) -> None:
    """Print from the first process alone, and apart from any JSON on the standard output."""
    if _rank_and_size()[0] == 0:
        print(text, file=sys.stderr)


def _with_recipe(
    args: argparse.Namespace, needed: Iterable[str], processes: int = 1
) -> argparse.Namespace:
    """Fill in from the recipe what the command line leaves out."""
    given = {name: value for name, value in vars(args).items() if value not in (None, [])}
    recipe = read_recipe(args.recipe, processes, _tell_once) if args.recipe else {}
    if given.get("steps") or given.get("epochs"):  # either replaces the recipe's length
        recipe |= {"steps": 0, "epochs": 0}
    values = vars(args) | recipe | given
    if missing := [name for name in needed if not values[name]]:
        args.refuse(f"name the {' and the '.join(missing)}, here or in a recipe")
    return argparse.Namespace(**values)


def _model_loader(args: argparse.Namespace) -> "Callable[[], DiffusersBackbone]":
    """Refuse a wrong name or a missing extra now, and return what downloads and loads the model."""
    check_model(args.model)
    settings = ModelSettings.picked_from(vars(args))

    def load() -> "DiffusersBackbone":
        from ..diffusers.backbone import DiffusersBackbone

        return DiffusersBackbone.load(args.model, settings)

    return load


def _rank_and_size() -> tuple[int, int]:
    """Return this process's rank and the number of processes, as torchrun sets them."""
    rank, size = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "1")
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise SBAError(f"The environment's RANK {rank!r} does not go with WORLD_SIZE {size!r}.")
    return int(rank), int(size)


def train(given: argparse.Namespace) -> None:
    from ..training.arguments import check_arguments

    rank, size = _rank_and_size()
    args = _with_recipe(given, ("model", "dataset", "output"), size)
    settings = {name: value for name, value in vars(args).items() if name in TRAINING_SETTINGS}
    datasets = args.dataset, args.regularisation, args.validation
    check_arguments(
        args.model, args.output, datasets=datasets, values=settings, rank=rank, processes=size
    )

    from ..training import train as training
    from ..training.distributed import init_process_group

    with progress(shown=rank == 0) as listener, init_process_group(rank, size) as group:
        result = training.train(
            args.model,
            args.dataset,
            args.output,
            adapter=args.adapter,
            validation=args.validation,
            regularisation=args.regularisation,
            listener=listener,
            group=group,
            **settings,
        )
    if group.is_main:
        print(result.summary)


def dataset(given: argparse.Namespace) -> None:
    from ..data import report, sheet
    from ..data.folder import NothingToTrainError
    from ..data.joining import read_datasets
    from ..data.listing import check_outside
    from ..drawing import check_drawing_path, save_drawing
    from ..training.arguments import paths_in

    args = _with_recipe(given, ["dataset"])
    folders = paths_in(args.dataset)
    settings = DatasetSettings.picked_from(vars(args))
    with progress() as listener:
        try:
            dataset = read_datasets(folders, settings, listener, args.regularisation)
        except NothingToTrainError as error:
            if args.json:
                print(json.dumps(report.as_json(error.dataset)))
            raise
        crops = sheet.export_paths(dataset, args.export) if args.export else []
        written = args.sheet, *(path for _, path in crops)
        check_outside(written, [*folders, args.regularisation])
        for path in filter(None, written):
            check_drawing_path(path)
        if args.sheet:
            save_drawing(sheet.contact_sheet(dataset, listener), args.sheet)
        sheet.export(crops, listener)
    print(json.dumps(report.as_json(dataset)) if args.json else report.describe(dataset))


def inspect(args: argparse.Namespace) -> None:
    prompt = InspectSettings.picked_from(vars(args)).prompt
    if (prompt or args.picture) and not args.model:
        raise SBAError("--prompt and --picture need --model.")
    load_model = args.model and _model_loader(args)

    from ..adapter import inspection
    from ..adapter.file import load_adapter
    from ..drawing import check_drawing_path, save_drawing

    if args.picture:
        check_drawing_path(args.picture)
    print(inspection.describe(adapter := load_adapter(args.adapter)))
    if load_model:
        picture, said = inspection.gates(adapter, load_model(), prompt)
        print(said)
        if args.picture:
            save_drawing(picture, args.picture)


def sample(args: argparse.Namespace) -> None:
    settings = SampleSettings.picked_from(vars(args))
    steering = SteerSettings.picked_from(vars(args))
    strengths = args.strength or [1.0]
    if len(strengths) == 1:
        strengths *= len(args.adapter)
    if len(strengths) != len(args.adapter):
        raise SBAError("Give one --strength for all the adapters, or one for each.")
    paths = [output := args.output]
    if settings.pictures > 1:
        paths = [output.with_stem(f"{output.stem}_{seed}") for seed in settings.seeds]
    for path in paths:
        check_new(path, ".png")
    load_model = _model_loader(args)

    from ..adapter.file import load_adapter
    from ..diffusers.pictures import pictures
    from ..drawing import png

    adapters = [(load_adapter(path), s) for path, s in zip(args.adapter, strengths, strict=True)]
    backbone = load_model()
    with progress() as listener:
        made = pictures(backbone, adapters, settings, steering, listener=listener)
        for picture, path in zip(made, paths, strict=True):
            log(listener, f"Saved {write_new(path, png(picture))}")


def edit(args: argparse.Namespace) -> None:
    if (changes := LockSettings.picked_from(vars(args))) == LockSettings():
        args.refuse("give --trigger or --lock")
    check_new(args.output, ".safetensors")

    from ..adapter.file import adapter_bytes, load_adapter
    from ..adapter.lock import edited

    adapter = load_adapter(args.adapter)
    adapter.metadata = edited(adapter.metadata, changes)
    print(f"Saved {write_new(args.output, adapter_bytes(adapter))}")


def export_lora(args: argparse.Namespace) -> None:
    settings = ExportSettings.picked_from(vars(args))
    check_new(args.output, ".safetensors")
    load_model = _model_loader(args)

    from ..adapter import lora_export
    from ..adapter.file import load_adapter

    adapter = load_adapter(args.adapter)
    with progress() as listener:
        _, report = lora_export.export_lora(load_model(), adapter, args.output, settings, listener)
    print(report)
