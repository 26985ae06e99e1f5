"""The nodes that make, load, apply and save an adapter."""

import asyncio
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..sba_core.adapter.file import adapter_bytes, load_adapter
from ..sba_core.adapter.lock import edited
from ..sba_core.adapter.stacked import UNetAdapter
from ..sba_core.data.cache import key_of
from ..sba_core.data.listing import stamp_of
from ..sba_core.errors import SBAError
from ..sba_core.files import write_new
from ..sba_core.settings import AdapterSettings, LockSettings, SteerSettings, TrainSettings
from ..sba_core.sharing.identity import recorded
from . import inputs
from .applying import apply
from .host import folders
from .host.unet import view_of_model
from .host.workflow import workflow_metadata


def _adapter_path(name: str, hashes: str) -> Path:
    return folders.installed_adapters().find(name, recorded(hashes, name))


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
                io.String.Input(
                    "hashes",
                    optional=True,
                    socketless=True,
                    tooltip="Kept by the page: the SHA-256 of the file that each name stood for.",
                    extra_dict={"hidden": True},
                ),
                inputs.optional_clip(),
            ],
            outputs=[
                io.Model.Output(display_name="model"),
                inputs.Adapter.Output(display_name="adapter"),
                io.String.Output(display_name="trigger", tooltip="The word it was trained with."),
                inputs.clip_output(),
            ],
        )

    @classmethod
    async def validate_inputs(cls, adapter_name: str | None, hashes: str | None = "") -> bool | str:
        """Check the name in place of the list's check, which knows only this system's names."""
        try:
            if adapter_name is not None and hashes is not None:  # None: it is linked
                await asyncio.to_thread(_adapter_path, str(adapter_name), hashes)
        except SBAError as error:
            return str(error)
        return True

    @classmethod
    def fingerprint_inputs(cls, adapter_name: str | None, hashes: str | None = "", **_: Any) -> Any:
        installed_adapters = folders.installed_adapters()
        if adapter_name is None or hashes is None:
            return key_of([(str(path), stamp_of(path)) for path in installed_adapters.files()])
        return installed_adapters.sha256(_adapter_path(adapter_name, hashes))

    @classmethod
    def execute(
        cls, model: Any, adapter_name: str, strength: float, hashes: str = "", clip: Any = None
    ) -> Any:
        adapter = load_adapter(_adapter_path(adapter_name, hashes))
        trigger = adapter.metadata.get("sba_trigger", "")
        model, clip = apply(model, clip, adapter, strength)
        return io.NodeOutput(model, adapter, trigger, clip)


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
            description="Applies an adapter from another node to a model, by block and by time.",
            inputs=[
                inputs.model(),
                inputs.adapter(),
                inputs.strength(),
                *inputs.widgets(SteerSettings),
                inputs.optional_clip(),
            ],
            outputs=[io.Model.Output(display_name="model"), inputs.clip_output()],
        )

    @classmethod
    def execute(
        cls, model: Any, adapter: UNetAdapter, strength: float, clip: Any = None, **values: Any
    ) -> Any:
        steering = SteerSettings(**values)
        return io.NodeOutput(*apply(model, clip, adapter, strength, steering))


class SBASave(inputs.SavingNode):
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
                *inputs.widgets(LockSettings),
            ],
            hidden=inputs.WORKFLOW,
            is_output_node=True,
        )

    @classmethod
    def execute(cls, adapter: UNetAdapter, name: str, **values: Any) -> Any:
        adapter = adapter.copy()
        adapter.metadata = edited(adapter.metadata, LockSettings(**values))
        path = write_new(
            folders.new_path(name), adapter_bytes(adapter, workflow_metadata(cls.hidden))
        )
        return io.NodeOutput(ui=cls.saved(name, path, f"Saved {path.name}"))
