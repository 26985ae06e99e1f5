"""The `sba` command."""

import argparse
import io
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import SBAError
from .progress import TRAINING, ConsoleBars, Listener, Progress
from .settings import AdapterSettings, DatasetSettings, ModelSettings, TrainSettings


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sba", description="Spectral Basis Adapters for SDXL.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser("train", help="train an adapter on a folder of pictures")
    train.add_argument("--model", type=Path, required=True, help="An SDXL diffusers folder.")
    train.add_argument("--dataset", type=Path, required=True, help="Pictures and .txt captions.")
    train.add_argument("--output", type=Path, required=True, help="A new .safetensors file.")
    train.add_argument("--validation", type=Path, help="Pictures to measure the loss on.")
    for group in (DatasetSettings, TrainSettings, AdapterSettings, ModelSettings):
        for setting in group.describe():
            options: dict[str, Any] = {"default": setting.default, "help": setting.help}
            if isinstance(setting.default, bool):
                options["action"] = "store_true"
            else:
                options.update(type=type(setting.default), choices=setting.choices or None)
                options["help"] += " Default: %(default)r."
            train.add_argument("--" + setting.name.replace("_", "-"), **options)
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


def _train(args: argparse.Namespace) -> None:
    values = vars(args)
    settings, shape = TrainSettings.picked_from(values), AdapterSettings.picked_from(values)
    framing = DatasetSettings.picked_from(values)
    if args.output.suffix != ".safetensors":
        raise SBAError(f"The output's name must end in .safetensors: {args.output}")
    if args.output.exists():
        raise SBAError(f"{args.output} exists already. Choose another name, or delete it.")

    from .data.folder import read_dataset
    from .data.report import describe

    def read(folder: Path) -> Any:
        dataset = read_dataset(folder, framing, listener)
        print(describe(dataset))
        return dataset

    with _progress() as listener:
        dataset, validation = read(args.dataset), args.validation and read(args.validation)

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
        _train(args)
    except (SBAError, OSError) as error:
        print(f"sba: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
