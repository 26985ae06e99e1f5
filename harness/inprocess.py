"""ComfyUI and this pack, imported into the current process as ComfyUI's server would."""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

from .environment import ROOT, comfyui_folder

_PACK = "comfyui_sba"


def import_comfyui(cpu: bool = True, **flags: Any) -> Any:
    """The `comfy` package. Its command-line flags are those of the first call."""
    if _PACK in sys.modules:
        return sys.modules["comfy"]
    sys.path.insert(0, str(comfyui_folder()))  # first, as the pack has a `nodes` too
    vars(import_module("comfy.cli_args").args).update(flags, cpu=cpu)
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
