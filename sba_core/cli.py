"""The `sba` command."""

import argparse
import io
import json
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import SBAError
from .progress import TRAINING, ConsoleBars, Listener, Progress
from .settings import (
    REGULARISATION_HELP,
    AdapterSettings,
    DatasetSettings,
    ModelSettings,
    Settings,
    TrainSettings,
)

if TYPE_CHECKING:
    from .data.dataset import Dataset


def _add_settings(parser: argparse.ArgumentParser, *groups: type[Settings]) -> None:
    parser.add_argument("--regularisation", type=Path, metavar="DIR", help=REGULARISATION_HELP)
    for setting in (setting for group in groups for setting in group.describe()):
        options: dict[str, Any] = {"default": setting.default, "help": setting.help}
        if isinstance(setting.default, bool):
            options["action"] = "store_true"
        else:
            options.update(type=type(setting.default), choices=setting.choices or None)
            options["help"] += " Default: %(default)r."
        parser.add_argument("--" + setting.name.replace("_", "-"), **options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sba", description="Spectral Basis Adapters for SDXL.")
    commands = parser.add_subparsers(dest="command", required=True)
    pictures = "A folder of pictures and captions."

    train = commands.add_parser("train", help="train an adapter on a folder of pictures")
    train.set_defaults(run=_train)
    train.add_argument("--model", type=Path, required=True, help="An SDXL diffusers folder.")
    train.add_argument("--dataset", type=Path, required=True, help=pictures)
    train.add_argument("--output", type=Path, required=True, help="A new .safetensors file.")
    train.add_argument("--validation", type=Path, help="Pictures to measure the loss on.")
    _add_settings(train, DatasetSettings, TrainSettings, AdapterSettings, ModelSettings)

    dataset = commands.add_parser("dataset", help="show what would be trained from a folder")
    dataset.set_defaults(run=_dataset)
    dataset.add_argument("dataset", type=Path, metavar="DIR", help=pictures)
    dataset.add_argument("--json", action="store_true", help="List every file, as JSON.")
    dataset.add_argument("--export", type=Path, metavar="OUT", help="Write each training crop.")
    dataset.add_argument("--sheet", type=Path, metavar="PNG", help="Write the contact sheet.")
    _add_settings(dataset, DatasetSettings)
    return parser


@contextmanager
def _progress() -> Iterator[Listener]:
    """Console bars. While training, the first Ctrl-C waits for the step to end."""
    bars, interrupted = ConsoleBars(), False

    def on_interrupt(*_: Any) -> None:
        nonlocal interrupted
        if interrupted or bars.phase != TRAINING:
            raise KeyboardInterrupt
        interrupted = True

    def listener(progress: Progress) -> None:
        bars(progress)
        if interrupted:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, on_interrupt)
    try:
        with bars:
            yield listener
    finally:
        signal.signal(signal.SIGINT, previous)


def _read(args: argparse.Namespace, listener: Listener) -> "Dataset":
    from .data.folder import read_dataset

    settings = DatasetSettings.picked_from(vars(args))
    return read_dataset(args.dataset, settings, listener, args.regularisation)


def _dataset(args: argparse.Namespace) -> None:
    from .data import report, sheet
    from .data.folder import NothingToTrainError
    from .data.listing import is_within

    with _progress() as listener:
        try:
            dataset = _read(args, listener)
        except NothingToTrainError as error:
            if args.json:
                print(json.dumps(report.as_json(error.dataset)))
            raise
        crops = sheet.export_paths(dataset, args.export) if args.export else []
        own = [folder.resolve() for folder in (args.dataset, args.regularisation) if folder]
        for path in filter(None, (args.sheet, *(path for _, path in crops))):
            if is_within(path, own):
                raise SBAError(f"{path} would be trained on. Choose a place outside the dataset.")
        if args.sheet:
            args.sheet.parent.mkdir(parents=True, exist_ok=True)
            sheet.contact_sheet(dataset, listener).save(args.sheet, "PNG", compress_level=1)
        sheet.export(crops, listener)
    print(json.dumps(report.as_json(dataset)) if args.json else report.describe(dataset))


def _train(args: argparse.Namespace) -> None:
    values = vars(args)
    settings, shape = TrainSettings.picked_from(values), AdapterSettings.picked_from(values)
    if args.output.suffix != ".safetensors":
        raise SBAError(f"The output's name must end in .safetensors: {args.output}")
    if args.output.exists():
        raise SBAError(f"{args.output} exists already. Choose another name, or delete it.")

    from .data.folder import read_dataset
    from .data.report import describe

    with _progress() as listener:
        print(describe(dataset := _read(args, listener)))
        validation = args.validation and read_dataset(args.validation, dataset.settings, listener)
        if validation:
            print(f"Held out:\n{describe(validation)}")

        from .adapter.stacked import UNetAdapter
        from .diffusers.backbone import DiffusersBackbone
        from .training.run import train

        backbone = DiffusersBackbone.load(args.model, ModelSettings.picked_from(values))
        adapter = UNetAdapter.create(backbone.unet, shape, settings.seed)
        outcome = train(backbone, adapter, dataset, settings, args.output, validation, listener)
    print(outcome.describe())


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # file names may lie outside its code page
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    try:
        args.run(args)
    except (SBAError, OSError) as error:
        print(f"sba: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
