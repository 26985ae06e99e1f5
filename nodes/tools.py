"""The nodes that look into an adapter, and turn it into a LoRA."""

from typing import Any

from comfy_api.latest import io

from ..sba_core.adapter import inspection
from ..sba_core.adapter.lora_export import export_lora
from ..sba_core.adapter.stacked import UNetAdapter
from ..sba_core.settings import ExportSettings, InspectSettings
from . import inputs
from .host import folders
from .host.backbone import ComfyBackbone
from .host.progress import NodeProgress
from .host.sampling import without_adapter


class SBAInspect(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="SBAInspect",
            display_name="SBA Inspect",
            category=inputs.CATEGORY,
            description="Shows an adapter's metadata, and what its gates and lock do for a prompt.",
            inputs=[
                inputs.model(),
                inputs.clip(),
                inputs.adapter(),
                *inputs.widgets(InspectSettings),
            ],
            outputs=[
                io.Image.Output(display_name="gates"),
                io.String.Output(display_name="report"),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Any, clip: Any, adapter: UNetAdapter, **values: Any) -> Any:
        prompt = InspectSettings(**values).prompt
        picture, said = inspection.gates(adapter, ComfyBackbone(model, clip), prompt)
        image, text = inputs.image(picture), f"{said}\n{inspection.describe(adapter)}".strip()
        return io.NodeOutput(image, text, ui=inputs.shown(text, image))


class SBAExportLoRA(inputs.SavingNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="SBAExportLoRA",
            display_name="SBA Export LoRA",
            category=inputs.CATEGORY,
            description="Writes the nearest ordinary LoRA to output/loras, with its error.",
            inputs=[
                inputs.model(),
                inputs.clip(),
                inputs.adapter(),
                inputs.file_name("loras"),
                *inputs.widgets(ExportSettings),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Any, clip: Any, adapter: UNetAdapter, name: str, **values: Any) -> Any:
        path, settings = folders.new_path(name, "loras"), ExportSettings(**values)
        backbone = ComfyBackbone(without_adapter(model, adapter), clip)
        with NodeProgress() as progress:
            path, text = export_lora(backbone, adapter, path, settings, listener=progress)
        return io.NodeOutput(ui=cls.saved(name, path, text, kind="loras"))
