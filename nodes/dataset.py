"""The node that checks a folder and shows what will be trained."""

from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..sba_core.data.dataset import Dataset
from ..sba_core.data.folder import read_dataset
from ..sba_core.data.joining import join
from ..sba_core.data.report import describe, shared_first_tag
from ..sba_core.data.sheet import contact_sheet
from ..sba_core.data.subsets import fingerprint
from ..sba_core.errors import SBAError
from ..sba_core.settings import REGULARISATION_HELP, DatasetSettings
from . import inputs
from .host import datasets, folders
from .host.progress import NodeProgress

_NONE = "(none)"


def _found(*names: str | None) -> list[Path]:
    """Return the named folders. A linked name is None until the node runs, and is left out."""
    return [datasets.find(name) for name in names if name is not None and name != _NONE]


class SBADataset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        tooltip = "Pictures and their captions, in ComfyUI's input or datasets folder."
        names, configs = datasets.names()
        return io.Schema(
            node_id="SBADataset",
            display_name="SBA Dataset",
            category=inputs.CATEGORY,
            description="Reads a folder of pictures, and shows what will be trained.",
            inputs=[
                io.Combo.Input("folder", names + configs, tooltip=tooltip),
                io.Combo.Input(
                    "regularisation", [_NONE, *names], optional=True, tooltip=REGULARISATION_HELP
                ),
                *inputs.widgets(DatasetSettings),
                inputs.Dataset.Input(
                    "dataset", optional=True, tooltip="Another SBA Dataset, to train on as well."
                ),
            ],
            outputs=[
                inputs.Dataset.Output(display_name="dataset"),
                io.Image.Output(display_name="contact_sheet"),
                io.String.Output(display_name="report"),
            ],
            is_output_node=True,  # so that it can be run alone, to look before training
        )

    @classmethod
    def validate_inputs(cls, folder: str | None, regularisation: str | None = _NONE) -> bool | str:
        """Check the folders, as the list's own check does not say how to allow one."""
        try:
            _found(folder, regularisation)
        except SBAError as error:
            return str(error)
        return True

    @classmethod
    def fingerprint_inputs(
        cls, folder: str | None = None, regularisation: str | None = _NONE, **_: Any
    ) -> Any:
        if None in (folder, regularisation):
            return float("nan")  # never reuse the result
        return [fingerprint(path, datasets.roots()) for path in _found(folder, regularisation)]

    @classmethod
    def execute(
        cls, folder: str, regularisation: str = _NONE, dataset: Dataset | None = None, **values: Any
    ) -> Any:
        path, other = datasets.find(folder), next(iter(_found(regularisation)), None)
        with NodeProgress() as progress:
            settings, roots, cache = DatasetSettings(**values), datasets.roots(), folders.cache()
            own = read_dataset(path, settings, progress, other, roots=roots, cache=cache)
            dataset = join([dataset, own]) if dataset else own
            sheet = inputs.image(contact_sheet(dataset, progress))
        text = describe(dataset)
        shown = inputs.shown(text, sheet) | {"sba_trigger": [shared_first_tag(own)]}
        return io.NodeOutput(dataset, sheet, text, ui=shown)
