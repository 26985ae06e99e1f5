"""ComfyUI and this pack, imported into the current process as ComfyUI's server would."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

from .environment import ROOT, comfyui_folder

_PACK = "comfyui_sba"


@cache
def import_comfyui() -> Any:
    """The `comfy` package, on the CPU."""
    sys.path.insert(0, str(comfyui_folder()))  # first, as the pack has a `nodes` too
    import_module("comfy.cli_args").args.cpu = True
    for name in ("utils.install_util", "comfy.sd"):  # ComfyUI's `nodes` would hide its `utils`
        import_module(name)
    spec = spec_from_file_location(_PACK, ROOT / "__init__.py")
    assert spec is not None
    sys.modules[_PACK] = module_from_spec(spec)
    return sys.modules["comfy"]


def import_from_pack(name: str) -> Any:
    """A module as the nodes see it. Its classes are not those of the installed `sba_core`."""
    import_comfyui()
    return import_module(f"{_PACK}.{name}")
