"""What `--recipe` gives: from a TOML file, a training config of kohya's, or an adapter."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..data.documents import WINDOWS_PATHS
from ..diffusers.finding import is_hub_id
from ..errors import SBAError
from ..recipes.files import read_file, read_table
from ..recipes.kohya import KohyaConfig, is_kohya_config
from ..settings import TRAINING_SETTINGS, WatchSettings, checked_settings

_PLACES = ("model", "dataset", "regularisation", "validation", "adapter", "output")


def read_recipe(
    path: Path, processes: int = 1, tell: Callable[[str], None] = lambda _: None
) -> dict[str, Any]:
    """Return its settings and paths. `tell` gets the report on a kohya config."""
    try:
        if path.suffix == ".safetensors":
            return _of_adapter(path, processes)
        if is_kohya_config(table := read_table(path)):
            return _of_kohya(table, path, tell)
        return _of_table(table, path.parent)
    except SBAError as error:
        raise SBAError(f"The recipe {path.name}: {str(error).removesuffix('.')}.") from None


def _path(name: str, place: Any, folder: Path) -> Path:
    """Read a recipe's path, which starts from the recipe's own folder."""
    if type(place) is not str or not place or min(place) < " ":
        raise SBAError(f"{name} must be a path in quotes. {WINDOWS_PATHS}")
    return folder / (Path(place).expanduser() if place[:2] == "~/" else place)


def _of_kohya(table: Mapping[str, Any], path: Path, tell: Callable[[str], None]) -> dict[str, Any]:
    config, folder = KohyaConfig(table, samplers=[WatchSettings.preview_sampler]), path.parent
    places = {"model": config.take_text("pretrained_model_name_or_path")}
    if dataset := config.take_text("dataset_config"):  # which replaces the folders, as in kohya
        places["dataset"] = dataset
    else:
        places["dataset"] = config.take_text("train_data_dir")
        places["regularisation"] = config.take_text("reg_data_dir")

    if home := config.take_text("output_dir"):
        name = config.take_text("output_name") or "last"  # kohya's default
        if os.path.isdir(_path("output_dir", home, folder)):  # noqa: PTH112
            places["output"] = f"{home}/{name}.safetensors"
        else:
            config.leave_out("output_dir", "That folder is not here, so --output names the file")
    if config.prompt_file:
        prompts = _path("sample_prompts", config.prompt_file, folder)
        if prompts.suffix.lower() == ".txt" and os.path.isfile(prompts):  # noqa: PTH113
            config.set_prompts("\n".join(read_file(prompts).splitlines()))
        else:
            config.leave_out("sample_prompts", "It names no .txt file here. Use --preview-prompts")

    values = _of_table(config.settings | {k: v for k, v in places.items() if v}, folder)
    said = [f"{path.name} is a kohya config. It sets: {', '.join(values) or 'nothing'}."]
    if unused := config.report():
        said += ["Not used:", *(f"  {line}" for line in unused)]
    tell("\n".join(said))
    return values


def _of_table(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Check a recipe that has our own names."""
    values = {name.replace("-", "_"): value for name, value in table.items()}
    if "datasets" in table:
        raise SBAError("it is a kohya dataset config, not a training config. Give it as --dataset.")
    if tables := [name for name, value in table.items() if isinstance(value, dict)]:
        raise SBAError(f"remove the line [{tables[0]!s:.50}], as settings stand under no heading.")
    if len(values) < len(table):
        raise SBAError("a setting is there twice, with - and with _.")

    places: dict[str, Any] = {}
    for name in (name for name in _PLACES if name in values):
        places[name] = _path(name, place := values.pop(name), folder)
        if name == "model":
            places[name] = place if is_hub_id(place, folder) else str(places[name])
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
