"""ComfyUI's entry point."""

from typing import Any

WEB_DIRECTORY = "web"


def comfy_entrypoint() -> Any:
    from .nodes import SBAExtension  # here, so that tools can import this file without ComfyUI

    return SBAExtension()
