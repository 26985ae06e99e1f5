"""What each `sba` command does. Imports wait until needed, so that a mistake is told at once."""

import argparse
import json
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import SBAError
from .progress import TRAINING, ConsoleBars, Listener, Progress
from .settings import (
    AdapterSettings,
    DatasetSettings,
    ExportSettings,
    InspectSettings,
    ModelSettings,
    TrainSettings,
    WatchSettings,
)

if TYPE_CHECKING:
    from .data.dataset import Dataset
    from .diffusers.backbone import DiffusersBackbone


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


def _backbone(args: argparse.Namespace) -> "DiffusersBackbone":
    from .diffusers.backbone import DiffusersBackbone

    return DiffusersBackbone.load(args.model, ModelSettings.picked_from(vars(args)))


def _check_suffix(output: Path) -> None:
    if output.suffix != ".safetensors":
        raise SBAError(f"The output's name must end in .safetensors: {output}")


def _taken(output: Path) -> SBAError:
    return SBAError(f"{output} exists already. Choose another name, or delete it.")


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


def dataset(args: argparse.Namespace) -> None:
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


def train(args: argparse.Namespace) -> None:
    values = vars(args)
    settings, shape = TrainSettings.picked_from(values), AdapterSettings.picked_from(values)
    watch, output = WatchSettings.picked_from(values), args.output
    _check_suffix(output)
    own = [folder for folder in (args.dataset, args.regularisation, args.validation) if folder]
    _check_outside([output], own)  # its previews would join the dataset
    finished = _run_behind(output)
    if output.exists() and not finished:
        raise _taken(output)

    from .data.folder import read_dataset
    from .data.report import describe

    with _progress() as listener:
        print(describe(dataset := _read(args, listener)))
        validation = args.validation and read_dataset(args.validation, dataset.settings, listener)
        if validation:
            print(f"Held out:\n{describe(validation)}")

        from .adapter.file import load_adapter
        from .adapter.stacked import UNetAdapter
        from .training.run import Run

        adapter = args.adapter and load_adapter(args.adapter)
        backbone = _backbone(args)
        adapter = adapter or UNetAdapter.create(backbone.unet, shape, settings.seed)
        run = Run(backbone, adapter, dataset, settings, output, validation, watch)
        if not output.exists():
            print(run.train(listener).summary)
        elif finished == run.folder.key:
            run.folder.drop_states()
            print(f"{output.name} is the finished result of this same run.")
        else:
            raise _taken(output)


def inspect(args: argparse.Namespace) -> None:
    prompt = InspectSettings.picked_from(vars(args)).prompt.strip()
    if (prompt or args.picture) and not args.model:
        raise SBAError("--prompt and --picture need --model.")

    from . import inspection
    from .adapter.file import load_adapter

    print(inspection.describe(adapter := load_adapter(args.adapter)))
    if args.model:
        picture, said = inspection.gates(adapter, _backbone(args), prompt)
        print(said)
        if args.picture:
            args.picture.parent.mkdir(parents=True, exist_ok=True)
            picture.save(args.picture, "PNG")


def export_lora(args: argparse.Namespace) -> None:
    settings = ExportSettings.picked_from({**vars(args), "prompt": args.prompt.strip()})
    _check_suffix(args.output)
    if args.output.exists():
        raise _taken(args.output)

    from .adapter.file import load_adapter
    from .lora import export

    adapter = load_adapter(args.adapter)
    with _progress() as listener:
        print(export.export_lora(_backbone(args), adapter, args.output, settings, listener))
