"""The nodes that make, load, apply and save an adapter."""

from typing import Any

from comfy_api.latest import io

from ..sba_core.adapter.file import load_adapter, save_adapter
from ..sba_core.adapter.stacked import UNetAdapter
from ..sba_core.settings import AdapterSettings, TrainSettings
from . import inputs
from .host import folders
from .host.sampling import with_adapter
from .host.unet import view_of_model
from .host.workflow import workflow_metadata


class SBALoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        names = folders.adapter_names()
        return io.Schema(
            node_id="SBALoader",
            display_name="SBA Loader",
            category=inputs.CATEGORY,
            description="Applies an adapter file to a model.",
            inputs=[
                inputs.model(),
                io.Combo.Input("adapter_name", names, tooltip="From models/sba or output/sba."),
                inputs.strength(),
            ],
            outputs=[
                io.Model.Output(display_name="model"),
                inputs.Adapter.Output(display_name="adapter"),
                io.String.Output(display_name="trigger", tooltip="The word it was trained with."),
            ],
        )

    @classmethod
    def validate_inputs(cls, adapter_name: str | None) -> bool | str:
        """Replaces the list's own check, which refuses a name saved on another system."""
        if adapter_name is None or folders.find_adapter(adapter_name):  # None: it is linked
            return True
        return folders.missing_adapter(adapter_name)

    @classmethod
    def fingerprint_inputs(cls, adapter_name: str | None = None, **_: Any) -> Any:
        path = adapter_name and folders.find_adapter(adapter_name)
        return [path.stat().st_size, path.stat().st_mtime_ns] if path else None

    @classmethod
    def execute(cls, model: Any, adapter_name: str, strength: float) -> Any:
        adapter = load_adapter(folders.adapter_path(adapter_name))
        trigger = adapter.metadata.get("sba_trigger", "")
        return io.NodeOutput(with_adapter(model, adapter, strength), adapter, trigger)


class SBAInject(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        seed = next(setting for setting in TrainSettings.describe() if setting.name == "seed")
        return io.Schema(
            node_id="SBAInject",
            display_name="SBA Inject",
            category=inputs.CATEGORY,
            description="Makes a new, untrained adapter for a model.",
            inputs=[inputs.model(), *inputs.widgets(AdapterSettings), inputs.widget(seed)],
            outputs=[inputs.Adapter.Output(display_name="adapter")],
        )

    @classmethod
    def execute(cls, model: Any, seed: int, **shape: Any) -> Any:
        settings = AdapterSettings(**shape)
        return io.NodeOutput(UNetAdapter.create(view_of_model(model), settings, seed))


class SBAApply(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="SBAApply",
            display_name="SBA Apply",
            category=inputs.CATEGORY,
            description="Applies an adapter from another node to a model.",
            inputs=[
                inputs.model(),
                inputs.Adapter.Input("adapter", tooltip="From SBA Train, Loader or Inject."),
                inputs.strength(),
            ],
            outputs=[io.Model.Output(display_name="model")],
        )

    @classmethod
    def execute(cls, model: Any, adapter: UNetAdapter, strength: float) -> Any:
        return io.NodeOutput(with_adapter(model, adapter, strength))


class SBASave(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="SBASave",
            display_name="SBA Save",
            category=inputs.CATEGORY,
            description="Writes an adapter, with this workflow, to output/sba.",
            inputs=[
                inputs.Adapter.Input("adapter", tooltip="The adapter to write."),
                inputs.file_name(),
            ],
            hidden=inputs.WORKFLOW,
            is_output_node=True,
        )

    @classmethod
    def execute(cls, adapter: UNetAdapter, name: str) -> Any:
        path = folders.new_adapter_path(name)
        save_adapter(adapter, path, workflow_metadata(cls.hidden))
        return io.NodeOutput(ui=inputs.saved_report(path, f"Saved {path.name}"))
