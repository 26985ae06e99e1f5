"""The sockets and widgets that the nodes share."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from comfy_api.latest import io, ui
from PIL import Image

from ..sba_core.errors import SBAError
from ..sba_core.settings import Setting, Settings
from .host import results
from .host.folders import checked_name, listed_name

CATEGORY = "SBA"
Adapter = io.Custom("SBA_ADAPTER")
Dataset = io.Custom("SBA_DATASET")
WORKFLOW = [io.Hidden.prompt, io.Hidden.extra_pnginfo]


def widget(setting: Setting, optional: bool = False) -> Any:
    name, default = setting.name, setting.default
    common = {"default": default, "tooltip": setting.help}
    optional = optional or setting.advanced or setting.multiline
    common.update(advanced=setting.advanced, optional=optional)
    if setting.choices:
        return io.Combo.Input(name, options=list(setting.choices), **common)
    if isinstance(default, str):
        return io.String.Input(name, multiline=setting.multiline, **common)
    if setting.between is None:
        return io.Boolean.Input(name, **common)
    common.update(min=setting.between[0], max=setting.between[1], step=setting.step)
    if isinstance(default, float):
        return io.Float.Input(name, **common)
    # The page would otherwise change a seed after each run, and so train again on every queue.
    return io.Int.Input(name, control_after_generate=False, **common)


def widgets(group: type[Settings]) -> list[Any]:
    return [widget(setting) for setting in group.describe()]


def model() -> Any:
    return io.Model.Input("model", tooltip="An SDXL model.")


def strength() -> Any:
    tooltip = "How strongly the adapter acts: 1 is as trained, and 0 is off."
    return io.Float.Input("strength", default=1.0, min=-10.0, max=10.0, step=0.01, tooltip=tooltip)


def clip() -> Any:
    return io.Clip.Input("clip", tooltip="The model's text encoders.")


def optional_clip() -> Any:
    tooltip = "Send the CLIP through this node to the prompts, so that the lock can read them."
    return io.Clip.Input("clip", optional=True, tooltip=tooltip)


def clip_output() -> Any:
    return io.Clip.Output(display_name="clip", tooltip="Encode the prompts with this one.")


def adapter() -> Any:
    return Adapter.Input("adapter", tooltip="From SBA Train, Loader or Inject.")


def file_name(kind: str = "sba") -> Any:
    tooltip = f"The file's name in output/{kind}. A number is added, so nothing is overwritten."
    return io.String.Input("name", default="my_adapter", tooltip=tooltip)


def single(lists: dict[str, list[Any]]) -> dict[str, Any]:
    """For a node that takes lists: the inputs of which it wants just one."""
    for name, values in lists.items():
        if len(values) != 1:
            raise SBAError(f"{name} takes one value, and was given a list of {len(values)}.")
    return {name: value for name, (value,) in lists.items()}


def image(picture: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(picture))[None] / 255


def shown(text: str, *images: torch.Tensor) -> dict[str, Any]:
    files = [file for each in images for file in ui.PreviewImage(each).as_dict()["images"]]
    return {**ui.PreviewText(text).as_dict(), **({"images": files} if files else {})}


class SavingNode(io.ComfyNode):
    """A node that writes a file under its `name` input, and runs again if that is deleted."""

    @staticmethod
    def _one(name: Any) -> Any:
        return name[0] if isinstance(name, list) else name

    @classmethod
    def validate_inputs(cls, name: Any = None) -> bool | str:
        try:
            if isinstance(name := cls._one(name), str):  # None while it is linked
                checked_name(name)
        except SBAError as error:
            return str(error)
        return True

    @classmethod
    def fingerprint_inputs(cls, name: Any = None, **_: Any) -> int:
        return results.fingerprint(cls.define_schema().node_id, cls._one(name))

    @classmethod
    def saved(
        cls, name: str, path: Path, text: str, *images: torch.Tensor, kind: str = "sba"
    ) -> dict[str, Any]:
        """Return what the page shows for the file. `sba_saved` makes it refresh the loaders."""
        results.remember(cls.define_schema().node_id, name, path)
        return {**shown(text, *images), "sba_saved": [{"name": listed_name(path, kind)}]}
