"""The commands' arguments. Those that are settings come from `settings`, as the nodes' do."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from .. import settings
from . import commands

_PICTURES, _ADAPTER = "A folder of pictures and captions.", "An adapter's .safetensors file."
_MODEL = "An SDXL checkpoint in .safetensors, a diffusers folder, or a Hugging Face id."
_OUTPUT = "A new .safetensors file."
_RECIPE = (
    "A TOML file of train's options, a kohya training config in TOML or JSON, or an adapter whose "
    "settings to use again. The command line overrides it."
)
_HEADINGS = {
    settings.DatasetSettings: "the pictures",
    settings.TrainSettings: "training",
    settings.EpochSettings: "the length in epochs",
    settings.WatchSettings: "previews, saves and the lock",
    settings.AdapterSettings: "a new adapter",
    settings.ModelSettings: "the model",
    settings.SteerSettings: "steering, for every adapter",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


class _Lines(argparse.Action):
    def __call__(self, _: Any, namespace: Any, values: Any, __: Any = None) -> None:
        earlier = [getattr(namespace, self.dest)] if self.dest in namespace else []
        setattr(namespace, self.dest, "\n".join([*earlier, *values]))


def _add_settings(parser: argparse.ArgumentParser, *groups: type[settings.Settings]) -> None:
    """Add the groups' options. One not given stays out of the result, so a recipe can give it."""
    if settings.DatasetSettings in groups:
        parser.add_argument("--recipe", type=Path, metavar="FILE", help=_RECIPE)
        parser.add_argument(
            "--regularisation", type=Path, metavar="DIR", help=settings.REGULARISATION_HELP
        )
    for group in groups:
        section = parser.add_argument_group(_HEADINGS[group]) if group in _HEADINGS else parser
        for setting in group.describe():
            kind, said = type(setting.default), setting.help
            options: dict[str, Any] = {"default": argparse.SUPPRESS}
            if kind is bool:
                options["action"] = argparse.BooleanOptionalAction
            elif setting.multiline:
                options.update(nargs="+", action=_Lines, metavar="LINE")
            elif setting.choices:
                options["choices"] = setting.choices
            else:
                options.update(type=kind, metavar={int: "N", float: "X"}.get(kind, "TEXT"))
            if setting.shown_default:
                said += f" Default: {setting.shown_default}."
            name = "--" + setting.name.replace("_", "-")
            section.add_argument(name, help=said.replace("%", "%%"), **options)


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="sba", description="Spectral Basis Adapters for SDXL.")
    choices = top.add_subparsers(metavar="COMMAND", required=True)

    def command(
        run: Callable[[argparse.Namespace], None], job: str, usage: str
    ) -> argparse.ArgumentParser:
        name = run.__name__.replace("_", "-")
        new = choices.add_parser(name, help=job, usage=f"sba {name} {usage} [options]")
        new.set_defaults(run=run, refuse=new.error)
        return new

    job = "train an adapter on a folder of pictures"
    add = (
        new := command(commands.train, job, "--model MODEL --dataset DIR --output FILE")
    ).add_argument
    add("--model", help=_MODEL)
    add("--dataset", type=Path, action="append", metavar="DIR", help=_PICTURES)
    add("--output", type=Path, metavar="FILE", help=_OUTPUT)
    add("--validation", type=Path, metavar="DIR", help="Pictures to measure the loss on.")
    add("--adapter", type=Path, metavar="FILE", help="A finished adapter to train further.")
    _add_settings(new, *settings.TRAINING_GROUPS)

    job = "show what would be trained from a folder"
    add = (new := command(commands.dataset, job, "DIR")).add_argument
    add("dataset", type=Path, nargs="*", metavar="DIR", help=_PICTURES)
    add("--json", action="store_true", help="List every file, as JSON.")
    add("--export", type=Path, metavar="OUT", help="Write each training crop.")
    add("--sheet", type=Path, metavar="PNG", help="Write the contact sheet.")
    _add_settings(new, settings.DatasetSettings)

    job = "show an adapter's metadata, gates and lock"
    add = (new := command(commands.inspect, job, "FILE")).add_argument
    add("adapter", type=Path, metavar="FILE", help=_ADAPTER)
    add("--model", help=f"{_MODEL} Needed for the gates and the lock.")
    add("--picture", type=Path, metavar="PNG", help="Write the gates' picture.")
    _add_settings(new, settings.InspectSettings, settings.ModelSettings)

    job, usage = "generate pictures", "--model MODEL --adapter FILE --prompt TEXT --output PNG"
    add = (new := command(commands.sample, job, usage)).add_argument
    add("--model", required=True, help=_MODEL)
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--adapter", type=Path, metavar="FILE", default=[], help="None, one or more.", **several)
    add("--strength", type=float, metavar="X", help="For all, or for each. Default: 1.", **several)
    add("--output", type=Path, required=True, metavar="PNG", help="A new file.")
    _add_settings(new, settings.SampleSettings, settings.SteerSettings, settings.ModelSettings)

    job, usage = "copy an adapter with other triggers or another lock", "FILE --output FILE"
    add = (new := command(commands.edit, job, usage)).add_argument
    add("adapter", type=Path, metavar="FILE", help=_ADAPTER)
    add("--output", type=Path, required=True, metavar="FILE", help=_OUTPUT)
    _add_settings(new, settings.LockSettings)

    job, usage = "write an adapter's nearest ordinary LoRA", "FILE --model MODEL --output FILE"
    add = (new := command(commands.export_lora, job, usage)).add_argument
    add("adapter", type=Path, metavar="FILE", help=_ADAPTER)
    add("--model", required=True, help=_MODEL)
    add("--output", type=Path, required=True, metavar="FILE", help=_OUTPUT)
    _add_settings(new, settings.ExportSettings, settings.ModelSettings)
    return top
