"""A run's settings from a TOML file, or from the adapter that it wrote."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from ..diffusers.finding import is_hub_id
from ..errors import SBAError
from ..settings import (
    TRAINING_SETTINGS,
    checked_settings,
)

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PLACES = ("model", "dataset", "regularisation", "validation", "adapter", "output")
_MAX_BYTES = 100_000
_MAX_DOTS = 1000  # tomllib takes time and memory by the square of the dots in a key


def read_recipe(path: Path, processes: int = 1) -> dict[str, Any]:
    try:
        return _of_adapter(path, processes) if path.suffix == ".safetensors" else _of_toml(path)
    except SBAError as error:
        raise SBAError(f"The recipe {path.name}: {str(error).removesuffix('.')}.") from None


def _of_toml(path: Path) -> dict[str, Any]:
    """Read a TOML recipe, whose paths start from its own folder."""
    from ..data.captions import read_text
    from ..data.listing import File

    slashes = "Write a Windows path in single quotes, or with forward slashes."
    text = read_text(File(path.name, path, None), _MAX_BYTES)
    text = re.sub("\r\n?", "\n", text).replace("\xa0", " ")  # as pasted from a web page
    if text.count(".") > _MAX_DOTS:
        raise SBAError(f"it holds more than {_MAX_DOTS} full stops.")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SBAError(
            f"not TOML: {error}. {slashes}" if "\\" in text else f"not TOML: {error}"
        ) from None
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
    return places | checked_settings(values, other_names=_PLACES)


def _of_adapter(path: Path, processes: int) -> dict[str, Any]:
    """Read an adapter's recipe. It is untrusted, so gives no path, nor any memory setting."""
    from ..adapter import lock
    from ..adapter.file import read_header
    from ..adapter.unet import optional_layers_in

    header = read_header(path)
    try:
        values = dict(json.loads(header.metadata["sba_recipe"]))
    except (KeyError, TypeError, ValueError, RecursionError):
        raise SBAError("it does not say how it was trained.") from None
    values = {str(name): value for name, value in values.items()}
    values |= optional_layers_in(header.layers)
    values |= {"rank": header.rank, "num_bases": header.bases}
    if trigger := header.metadata.get("sba_trigger"):
        values |= {"trigger": trigger, "lock_to_trigger": lock.KEY in header.metadata}
    values = {
        name: value
        for name, value in checked_settings(values).items()
        if not TRAINING_SETTINGS[name].memory_only
    }
    # The file's batch size is that of all the processes together.
    values["batch_size"] = -(-values.get("batch_size", 1) // processes)
    return values
