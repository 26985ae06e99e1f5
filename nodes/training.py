"""The three nodes of a training workflow."""

from typing import Any

import numpy as np
import torch
from comfy_api.latest import io, ui

from ..sba_core.adapter.stacked import UNetAdapter
from ..sba_core.data import report
from ..sba_core.data.folder import Dataset, fingerprint, read_dataset
from ..sba_core.settings import AdapterSettings, DatasetSettings, ModelSettings, TrainSettings
from ..sba_core.training.run import train
from . import inputs
from .host import folders
from .host.backbone import ComfyBackbone
from .host.loading import load_sdxl
from .host.progress import NodeProgress
from .host.sampling import with_adapter, without_adapter
from .host.workflow import workflow_metadata


class SBALoadSDXL(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        tooltip = "A file in models/checkpoints, a folder in models/diffusers, or the miniature."
        return io.Schema(
            node_id="SBALoadSDXL",
            display_name="SBA Load SDXL",
            category=inputs.CATEGORY,
            description="Loads an SDXL model so that it can be trained without a second copy.",
            inputs=[
                io.Combo.Input("model_name", list(folders.models()), tooltip=tooltip),
                *inputs.widgets(ModelSettings),
            ],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls, model_name: str, **settings: Any) -> Any:
        return io.NodeOutput(*load_sdxl(folders.model_path(model_name), ModelSettings(**settings)))


class SBADataset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        tooltip = "Pictures and their .txt captions, in ComfyUI's input or datasets folder."
        return io.Schema(
            node_id="SBADataset",
            display_name="SBA Dataset",
            category=inputs.CATEGORY,
            description="Reads a folder of pictures, and shows what will be trained.",
            inputs=[
                io.Combo.Input("folder", folders.dataset_names(), tooltip=tooltip),
                *inputs.widgets(DatasetSettings),
            ],
            outputs=[
                inputs.Dataset.Output(display_name="dataset"),
                io.Image.Output(display_name="contact_sheet"),
                io.String.Output(display_name="report"),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def fingerprint_inputs(cls, folder: str | None = None, **_: Any) -> Any:
        if folder is None:  # linked, so unknown until the node runs: never reuse the result
            return float("nan")
        return fingerprint(folders.dataset_folder(folder).path)

    @classmethod
    def execute(cls, folder: str, **settings: Any) -> Any:
        path, root = folders.dataset_folder(folder)
        with NodeProgress() as progress:
            dataset = read_dataset(path, DatasetSettings(**settings), progress, root)
        sheet = torch.from_numpy(np.array(report.contact_sheet(dataset)))[None] / 255
        text = report.describe(dataset)
        shown = {**ui.PreviewImage(sheet).as_dict(), **ui.PreviewText(text).as_dict()}
        return io.NodeOutput(dataset, sheet, text, ui=shown)


class SBATrain(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        start = "From SBA Inject, or a finished adapter to train further. Default: a new one."
        held_out = "Pictures that are not trained on. Their loss is measured before and after."
        return io.Schema(
            node_id="SBATrain",
            display_name="SBA Train",
            category=inputs.CATEGORY,
            description="Trains an adapter and saves it to output/sba.",
            inputs=[
                inputs.model(),
                io.Clip.Input("clip", tooltip="The model's text encoders."),
                io.Vae.Input("vae", tooltip="The model's VAE."),
                inputs.Dataset.Input("dataset", tooltip="From SBA Dataset."),
                inputs.file_name(),
                *inputs.widgets(TrainSettings),
                inputs.Adapter.Input("adapter", optional=True, tooltip=start),
                inputs.Dataset.Input("validation", optional=True, tooltip=held_out),
            ],
            outputs=[
                io.Model.Output(display_name="model", tooltip="With the new adapter applied."),
                inputs.Adapter.Output(display_name="adapter"),
            ],
            hidden=[*inputs.WORKFLOW, io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        clip: Any,
        vae: Any,
        dataset: Dataset,
        name: str,
        adapter: UNetAdapter | None = None,
        validation: Dataset | None = None,
        **values: Any,
    ) -> Any:
        if adapter:  # with both of SBA Loader's outputs connected, it would count twice
            model = without_adapter(model, adapter)
        settings, backbone = TrainSettings(**values), ComfyBackbone(model, clip, vae)
        start = adapter or UNetAdapter.create(backbone.unet, AdapterSettings(), settings.seed)
        path, workflow = folders.new_adapter_path(name), workflow_metadata(cls.hidden)
        with NodeProgress(text_on=cls.hidden.unique_id) as progress:
            outcome = train(
                backbone, start, dataset, settings, path, validation, progress, workflow
            )
        shown = inputs.saved_report(outcome.path, outcome.describe())
        return io.NodeOutput(with_adapter(model, outcome.adapter), outcome.adapter, ui=shown)
