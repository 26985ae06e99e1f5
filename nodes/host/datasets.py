"""The folders that a workflow may name as a dataset. Workflows are untrusted."""

import os
from pathlib import Path

import folder_paths

from ...sba_core.data.listing import ADD_A_ROOT, MAX_DEPTH, is_listed, is_within
from ...sba_core.data.subsets import is_config_name
from ...sba_core.errors import SBAError
from ...sba_core.names import inside
from .folders import PACK

_DEMO = "demo/dataset"


def _bases() -> list[Path]:
    named = folder_paths.get_input_directory(), *folder_paths.get_folder_paths("datasets")
    return [Path(base).resolve() for base in named]


def roots() -> list[Path]:
    return [*_bases(), (PACK / _DEMO).resolve()]


def names() -> tuple[list[str], list[str]]:
    """Return the folders, and other trainers' files that may list folders."""
    found, configs, allowed = {_DEMO}, set[str](), roots()
    for base in _bases():
        for parent, children, files in os.walk(base):
            place = Path(parent).relative_to(base)
            children[:] = [
                child
                for child in children
                if is_listed(child)
                and len(place.parts) < MAX_DEPTH
                and is_within(Path(parent, child), allowed)
            ]
            found.update((place / child).as_posix() for child in children)
            configs.update((place / name).as_posix() for name in files if is_config_name(name))
    folders = sorted(found, key=lambda name: (name == "3d", name))  # 3d is ComfyUI's own
    return folders, sorted(configs)


def find(name: str) -> Path:
    if relative := inside(name):
        for base in _bases():
            exists = os.path.exists if is_config_name(name) else os.path.isdir
            if exists(path := base / relative) and is_within(path, roots()):
                return path
    if name == _DEMO:
        return PACK / _DEMO
    raise SBAError(
        f"There is no dataset folder {name[:200]!r} inside ComfyUI's input or datasets folder. "
        f"Move it there, or {ADD_A_ROOT} and restart."
    )
