"""The `sba` command."""

import argparse
import io
import json
import logging
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
    WatchSettings,
)

if TYPE_CHECKING:
    from .data.dataset import Dataset


class _Lines(argparse.Action):
    def __call__(self, _: Any, namespace: Any, values: Any, __: Any = None) -> None:
        setattr(namespace, self.dest, "\n".join([getattr(namespace, self.dest), *values]))


def _add_settings(parser: argparse.ArgumentParser, *groups: type[Settings]) -> None:
    parser.add_argument("--regularisation", type=Path, metavar="DIR", help=REGULARISATION_HELP)
    for setting in (setting for group in groups for setting in group.describe()):
        options: dict[str, Any] = {
            "default": setting.default,
            "help": setting.help.replace("%", "%%"),
        }
        if isinstance(setting.default, bool):
            options["action"] = argparse.BooleanOptionalAction
        elif setting.multiline:
            options.update(nargs="+", action=_Lines, metavar="LINE")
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
    train.add_argument("--adapter", type=Path, help="A finished adapter to train further.")
    _add_settings(
        train, DatasetSettings, TrainSettings, WatchSettings, AdapterSettings, ModelSettings
    )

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
    """Console bars. While training, a first Ctrl-C or SIGTERM waits for the step to end."""
    bars, signals, raised = ConsoleBars(), 0, False

    def stop() -> None:
        nonlocal raised
        raised = True
        raise KeyboardInterrupt

    def on_signal(*_: Any) -> None:
        nonlocal signals
        signals += 1
        if signals > 1 or bars.phase != TRAINING:
            stop()

    def listener(progress: Progress) -> None:
        bars(progress)
        if signals and not raised:
            stop()

    with ExitStack() as undo, bars:
        for number in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.signal(number, on_signal))
        yield listener


def _read(args: argparse.Namespace, listener: Listener) -> "Dataset":
    from .data.folder import read_dataset

    settings = DatasetSettings.picked_from(vars(args))
    return read_dataset(args.dataset, settings, listener, args.regularisation)


def _check_outside(paths: Iterable[Path], folders: Iterable[Path]) -> None:
    from .data.listing import is_within

    datasets = [folder.resolve() for folder in folders]
    for path in paths:
        if is_within(path, datasets):
            raise SBAError(f"{path} is among the pictures. Choose a place outside the dataset.")


def _run_behind(path: Path) -> str:
    """The key of the run that wrote an adapter; empty for any other file."""
    if not path.exists():  # the usual case, in which a mistake is told without waiting for torch
        return ""
    from .adapter.file import load_adapter

    try:
        return load_adapter(path).metadata.get("sba_run", "")
    except SBAError:
        return ""


def _dataset(args: argparse.Namespace) -> None:
    from .data import report, sheet
    from .data.folder import NothingToTrainError

    with _progress() as listener:
        try:
            dataset = _read(args, listener)
        except NothingToTrainError as error:
            if args.json:
                print(json.dumps(report.as_json(error.dataset)))
            raise
        crops = sheet.export_paths(dataset, args.export) if args.export else []
        written = filter(None, (args.sheet, *(path for _, path in crops)))
        _check_outside(written, filter(None, (args.dataset, args.regularisation)))
        if args.sheet:
            args.sheet.parent.mkdir(parents=True, exist_ok=True)
            sheet.contact_sheet(dataset, listener).save(args.sheet, "PNG", compress_level=1)
        sheet.export(crops, listener)
    print(json.dumps(report.as_json(dataset)) if args.json else report.describe(dataset))


def _train(args: argparse.Namespace) -> None:
    values = vars(args)
    settings, shape = TrainSettings.picked_from(values), AdapterSettings.picked_from(values)
    watch, output = WatchSettings.picked_from(values), args.output
    if output.suffix != ".safetensors":
        raise SBAError(f"The output's name must end in .safetensors: {output}")
    own = [folder for folder in (args.dataset, args.regularisation, args.validation) if folder]
    _check_outside([output], own)  # its previews would join the dataset
    taken = SBAError(f"{output} exists already. Choose another name, or delete it.")
    finished = _run_behind(output)
    if output.exists() and not finished:
        raise taken

    from .data.folder import read_dataset
    from .data.report import describe

    with _progress() as listener:
        print(describe(dataset := _read(args, listener)))
        validation = args.validation and read_dataset(args.validation, dataset.settings, listener)
        if validation:
            print(f"Held out:\n{describe(validation)}")

        from .adapter.file import load_adapter
        from .adapter.stacked import UNetAdapter
        from .diffusers.backbone import DiffusersBackbone
        from .training.run import Run

        adapter = args.adapter and load_adapter(args.adapter)
        backbone = DiffusersBackbone.load(args.model, ModelSettings.picked_from(values))
        adapter = adapter or UNetAdapter.create(backbone.unet, shape, settings.seed)
        run = Run(backbone, adapter, dataset, settings, output, validation, watch)
        if not output.exists():
            print(run.train(listener).summary)
        elif finished == run.folder.key:
            run.folder.drop_states()
            print(f"{output.name} is the finished result of this same run.")
        else:
            raise taken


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
