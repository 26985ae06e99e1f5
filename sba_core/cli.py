"""The `sba` command's arguments and exit codes."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import commands as run
from .errors import SBAError
from .settings import (
    REGULARISATION_HELP,
    AdapterSettings,
    DatasetSettings,
    ExportSettings,
    InspectSettings,
    ModelSettings,
    Settings,
    TrainSettings,
    WatchSettings,
)


class _Lines(argparse.Action):
    def __call__(self, _: Any, namespace: Any, values: Any, __: Any = None) -> None:
        setattr(namespace, self.dest, "\n".join([getattr(namespace, self.dest), *values]))


def _add_settings(parser: argparse.ArgumentParser, *groups: type[Settings]) -> None:
    if DatasetSettings in groups:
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
    pictures, model = "A folder of pictures and captions.", "An SDXL diffusers folder."
    output, adapter = "A new .safetensors file.", "An adapter's .safetensors file."

    train = commands.add_parser("train", help="train an adapter on a folder of pictures")
    train.set_defaults(run=run.train)
    train.add_argument("--model", type=Path, required=True, help=model)
    train.add_argument("--dataset", type=Path, required=True, help=pictures)
    train.add_argument("--output", type=Path, required=True, help=output)
    train.add_argument("--validation", type=Path, help="Pictures to measure the loss on.")
    train.add_argument("--adapter", type=Path, help="A finished adapter to train further.")
    _add_settings(
        train, DatasetSettings, TrainSettings, WatchSettings, AdapterSettings, ModelSettings
    )

    dataset = commands.add_parser("dataset", help="show what would be trained from a folder")
    dataset.set_defaults(run=run.dataset)
    dataset.add_argument("dataset", type=Path, metavar="DIR", help=pictures)
    dataset.add_argument("--json", action="store_true", help="List every file, as JSON.")
    dataset.add_argument("--export", type=Path, metavar="OUT", help="Write each training crop.")
    dataset.add_argument("--sheet", type=Path, metavar="PNG", help="Write the contact sheet.")
    _add_settings(dataset, DatasetSettings)

    inspect = commands.add_parser("inspect", help="show an adapter's metadata, gates and lock")
    inspect.set_defaults(run=run.inspect)
    inspect.add_argument("adapter", type=Path, metavar="FILE", help=adapter)
    inspect.add_argument("--model", type=Path, help=f"{model} Needed for the gates and the lock.")
    inspect.add_argument("--picture", type=Path, metavar="PNG", help="Write the gates' picture.")
    _add_settings(inspect, InspectSettings, ModelSettings)

    export = commands.add_parser("export-lora", help="write an adapter's nearest ordinary LoRA")
    export.set_defaults(run=run.export_lora)
    export.add_argument("adapter", type=Path, metavar="FILE", help=adapter)
    export.add_argument("--model", type=Path, required=True, help=model)
    export.add_argument("--output", type=Path, required=True, help=output)
    _add_settings(export, ExportSettings, ModelSettings)
    return parser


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
