"""A run's settings from a TOML file, or from the adapter that it wrote."""

import json
import re
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ..diffusers.finding import is_hub_id
from ..errors import SBAError
from ..settings import (
    AdapterSettings,
    DatasetSettings,
    ModelSettings,
    Setting,
    TrainSettings,
    WatchSettings,
)

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

GROUPS = DatasetSettings, TrainSettings, WatchSettings, AdapterSettings, ModelSettings
_SETTINGS = {setting.name: setting for group in GROUPS for setting in group.describe()}
_PLACES = ("model", "dataset", "regularisation", "validation", "adapter", "output")
_MAX_BYTES = 100_000
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


def read_recipe(path: Path, processes: int = 1) -> dict[str, Any]:
    try:
        return _of_adapter(path, processes) if path.suffix == ".safetensors" else _of_toml(path)
    except SBAError as error:
        raise SBAError(f"The recipe {path.name}: {str(error).removesuffix('.')}.") from None


def _typed(setting: Setting, value: Any) -> Any:
    kind = type(setting.default)
    if setting.multiline and isinstance(value, list) and all(type(line) is str for line in value):
        value = "\n".join(value)
    if type(value) is int and (setting.choices or kind is float) and abs(value) < 2**63:
        value = kind(value)
    if type(value) is not kind:
        raise SBAError(f"{setting.name} must be {_KINDS[kind]}, not {value!r:.50}.")
    setting.check(value)
    return value


def _settings(values: Mapping[str, Any]) -> dict[str, Any]:
    for name in values.keys() - _SETTINGS.keys():
        near = get_close_matches(name[:50], [*_SETTINGS, *_PLACES], 1)
        remedy = f"Write {near[0]} if that is meant" if near else "sba train --help lists them"
        raise SBAError(f"there is no setting {name!r:.50}. {remedy}.")
    return {name: _typed(_SETTINGS[name], value) for name, value in values.items()}


def _of_toml(path: Path) -> dict[str, Any]:
    """Its paths start from its own folder."""
    from ..data.captions import read_text
    from ..data.listing import File

    slashes = "Write a Windows path in single quotes, or with forward slashes."
    text = read_text(File(path.name, path, None), _MAX_BYTES)
    text = re.sub("\r\n?", "\n", text).replace("\xa0", " ")  # as pasted from a web page
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SBAError(f"not TOML: {error}." + f" {slashes}" * ("\\" in text)) from None
    values = {name.replace("-", "_"): value for name, value in table.items()}
    if tables := [name for name, value in table.items() if isinstance(value, dict)]:
        raise SBAError(f"remove the line [{tables[0]!s:.50}], as settings stand under no heading.")
    if len(values) < len(table):
        raise SBAError("a setting is there twice, with - and with _.")

    places: dict[str, Any] = {}
    for name in values.keys() & _PLACES:
        place = values.pop(name)
        if type(place) is not str or not place or min(place) < " ":
            raise SBAError(f"{name} must be a path in quotes. {slashes}")
        places[name] = path.parent / (Path(place).expanduser() if place[:2] == "~/" else place)
        if name == "model":
            places[name] = place if is_hub_id(place, path.parent) else str(places[name])
    return places | _settings(values)


def _of_adapter(path: Path, processes: int) -> dict[str, Any]:
    """A stranger's file names no path, and what fitted its run to a machine is left out."""
    from ..adapter import lock
    from ..adapter.file import read_header
    from ..adapter.unet import optional_layers_in

    header = read_header(path)
    try:
        values = dict(json.loads(header.metadata["sba_recipe"]))
    except (KeyError, TypeError, ValueError, RecursionError):
        raise SBAError("it does not say how it was trained.") from None
    values = {str(name): value for name, value in values.items()} | optional_layers_in(
        header.layers
    )
    values |= {"rank": header.rank, "num_bases": header.bases}
    if trigger := header.metadata.get("sba_trigger"):
        values |= {"trigger": trigger, "lock_to_trigger": lock.KEY in header.metadata}
    values = {
        name: value for name, value in _settings(values).items() if not _SETTINGS[name].fitting
    }
    values["batch_size"] = -(-values.get("batch_size", 1) // processes)  # it holds the whole team's
    return values
