"""The nodes. `host` and `page` hold the rest of the code that knows ComfyUI."""

from comfy_api.latest import ComfyExtension, io

from .adapters import SBAApply, SBAInject, SBALoader, SBASave
from .dataset import SBADataset
from .host.folders import register_adapter_folders
from .page.routes import register_routes
from .tagging import SBAAddCaptions, SBAUncaptionedPictures
from .tools import SBAExportLoRA, SBAInspect
from .training import SBALoadSDXL, SBATrain


class SBAExtension(ComfyExtension):
    async def on_load(self) -> None:
        register_adapter_folders()
        register_routes()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        training = [SBALoadSDXL, SBADataset, SBATrain, SBAInject, SBASave]
        tagging = [SBAUncaptionedPictures, SBAAddCaptions]
        return [*training, *tagging, SBALoader, SBAApply, SBAInspect, SBAExportLoRA]
