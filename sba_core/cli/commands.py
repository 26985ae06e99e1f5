"""The commands other than `train`, and the checks that they share with it."""

import argparse
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ..diffusers.finding import find_model
from ..errors import SBAError
from ..files import write_whole
from ..progress import say
from ..settings import (
    DatasetSettings,
    ExportSettings,
    InspectSettings,
    ModelSettings,
    SampleSettings,
    SteerSettings,
)
from .console import progress
from .recipes import read_recipe

if TYPE_CHECKING:
    from ..diffusers.backbone import DiffusersBackbone


def with_recipe(
    args: argparse.Namespace, needed: Iterable[str], processes: int = 1
) -> argparse.Namespace:
    """The recipe fills in what the command line leaves out."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    values = vars(args) | (read_recipe(args.recipe, processes) if args.recipe else {}) | given
    if missing := [name for name in needed if not values[name]]:
        args.refuse(f"name the {' and the '.join(missing)}, here or in a recipe")
    return argparse.Namespace(**values)


def model_loader(args: argparse.Namespace) -> "Callable[[], DiffusersBackbone]":
    """A wrong name or a missing extra is told now, before anything slow."""
    path, settings = find_model(args.model), ModelSettings.picked_from(vars(args))
    name = Path(os.path.abspath(args.model)).name  # noqa: PTH100, as a link's target may be a hash

    def load() -> "DiffusersBackbone":
        from ..diffusers.backbone import DiffusersBackbone

        return DiffusersBackbone.load(path, settings, name)

    return load


def check_suffix(output: Path, suffix: str) -> None:
    if output.suffix != suffix:
        raise SBAError(f"The output's name must end in {suffix}: {output}")


def taken(output: Path) -> SBAError:
    return SBAError(f"{output} exists already. Choose another name, or delete it.")


def _check_new(outputs: Iterable[Path], suffix: str) -> None:
    for output in outputs:
        check_suffix(output, suffix)
        if output.exists():
            raise taken(output)


def check_outside(paths: Iterable[Path | None], folders: Iterable[Path | None]) -> None:
    from ..data.listing import is_within

    datasets = [folder.resolve() for folder in folders if folder]
    for path in filter(None, paths):
        if is_within(path, datasets):
            raise SBAError(f"{path} is among the pictures. Choose a place outside the dataset.")


def dataset(given: argparse.Namespace) -> None:
    from ..data import report, sheet
    from ..data.folder import NothingToTrainError, read_dataset

    args = with_recipe(given, ["dataset"])
    settings = DatasetSettings.picked_from(vars(args))
    with progress() as listener:
        try:
            dataset = read_dataset(args.dataset, settings, listener, args.regularisation)
        except NothingToTrainError as error:
            if args.json:
                print(json.dumps(report.as_json(error.dataset)))
            raise
        crops = sheet.export_paths(dataset, args.export) if args.export else []
        written = args.sheet, *(path for _, path in crops)
        check_outside(written, [args.dataset, args.regularisation])
        if args.sheet:
            args.sheet.parent.mkdir(parents=True, exist_ok=True)
            sheet.contact_sheet(dataset, listener).save(args.sheet, "PNG", compress_level=1)
        sheet.export(crops, listener)
    print(json.dumps(report.as_json(dataset)) if args.json else report.describe(dataset))


def inspect(args: argparse.Namespace) -> None:
    prompt = InspectSettings.picked_from(vars(args)).prompt
    if (prompt or args.picture) and not args.model:
        raise SBAError("--prompt and --picture need --model.")
    load_model = args.model and model_loader(args)

    from .. import inspection
    from ..adapter.file import load_adapter

    print(inspection.describe(adapter := load_adapter(args.adapter)))
    if load_model:
        picture, said = inspection.gates(adapter, load_model(), prompt)
        print(said)
        if args.picture:
            args.picture.parent.mkdir(parents=True, exist_ok=True)
            picture.save(args.picture, "PNG")


def sample(args: argparse.Namespace) -> None:
    settings, steering = (
        SampleSettings.picked_from(vars(args)),
        SteerSettings.picked_from(vars(args)),
    )
    strengths = args.strength or [1.0]
    strengths *= len(args.adapter) if len(strengths) == 1 else 1
    if len(strengths) != len(args.adapter):
        raise SBAError("Give one --strength for all the adapters, or one for each.")
    check_suffix(output := args.output, ".png")
    paths = [output.with_stem(f"{output.stem}_{seed}") for seed in settings.seeds]
    _check_new(paths := paths if len(paths) > 1 else [output], ".png")
    load_model = model_loader(args)

    from ..adapter.file import load_adapter
    from ..diffusers.pictures import pictures
    from ..training.previews import png

    adapters = [(load_adapter(path), s) for path, s in zip(args.adapter, strengths, strict=True)]
    backbone = load_model()
    output.parent.mkdir(parents=True, exist_ok=True)
    with progress() as listener:
        made = pictures(backbone, adapters, settings, steering, listener)
        for picture, path in zip(made, paths, strict=True):
            write_whole(path, png(picture))
            say(listener, f"Saved {path}")


def export_lora(args: argparse.Namespace) -> None:
    settings = ExportSettings.picked_from(vars(args))
    _check_new([args.output], ".safetensors")
    load_model = model_loader(args)

    from ..adapter.file import load_adapter
    from ..lora import export

    adapter = load_adapter(args.adapter)
    with progress() as listener:
        print(export.export_lora(load_model(), adapter, args.output, settings, listener))
