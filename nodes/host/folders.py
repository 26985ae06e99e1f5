"""Where adapters and models live. Names come from workflows, which are untrusted."""

import os
import re
from pathlib import Path, PurePosixPath

import folder_paths

from ...sba_core.data.cache import DiskCache
from ...sba_core.errors import SBAError
from ...sba_core.files import check_name_length
from ...sba_core.names import FORBIDDEN, portable
from ...sba_core.sharing.installed import SUFFIX, InstalledAdapters
from ...sba_core.training.run_folder import LONGEST_ENDING

PACK = Path(__file__).parents[2]
_DEMO_MODEL = "demo/mini_sdxl"


def _output(kind: str = "sba") -> Path:
    return Path(folder_paths.get_output_directory(), kind)


def installed() -> Path:
    return Path(folder_paths.models_dir, "sba")


def cache() -> DiskCache:
    """Return the disk cache, in a folder that ComfyUI keeps between starts and never serves."""
    return DiskCache(Path(folder_paths.get_system_user_directory("sba_cache")))


def installed_adapters() -> InstalledAdapters:
    return InstalledAdapters([Path(root) for root in folder_paths.get_folder_paths("sba")], cache())


def register_adapter_folders() -> None:
    models = installed()
    folder_paths.add_model_folder_path("sba", str(models))
    folder_paths.add_model_folder_path("sba", str(_output()))
    if os.access(models.parent, os.W_OK):
        models.mkdir(exist_ok=True)


def adapter_names() -> list[str]:
    names = folder_paths.get_filename_list("sba")
    return [name.replace(os.sep, "/") for name in names if name.lower().endswith(SUFFIX)]


def listed_name(saved: Path, kind: str = "sba") -> str:
    return saved.relative_to(_output(kind)).as_posix()


def checked_name(name: str) -> str:
    """Return a node's `name` with forward slashes and no suffix, if files can be named by it."""
    parts = name.replace("\\", "/").removesuffix(SUFFIX).split("/")
    check_name_length(PurePosixPath(*parts), ending=f"_00001{LONGEST_ENDING}{SUFFIX}")
    # Windows would rename some folders, and the numbering would then miss the files in them.
    renamed = os.name == "nt" and any(portable(part) != part for part in parts[:-1])
    if renamed or not all(part.strip(". ") and not FORBIDDEN.search(part) for part in parts):
        raise SBAError(
            f"{name!r} cannot be a file's name. Use letters, digits and spaces, "
            "with / for a subfolder."
        )
    return "/".join(parts)


def new_path(name: str, kind: str = "sba") -> Path:
    """Return a numbered file in output/`kind`, under a name that no installed one would hide."""
    base = checked_name(name)
    numbered = re.compile(rf"{re.escape(base)}_(\d+)[._]", re.IGNORECASE)
    # Uncached: ComfyUI holds its list still while a workflow runs. It also skips some folders.
    files = [file.replace(os.sep, "/") for file in folder_paths.get_filename_list_(kind)[0]]
    files += [listed_name(path, kind) for path in (_output(kind) / base).parent.glob(f"*{SUFFIX}")]
    taken = [int(match[1]) for file in files if (match := numbered.match(file))]
    return _output(kind) / f"{base}_{max(taken, default=0) + 1:05}{SUFFIX}"


def models() -> dict[str, Path]:
    found = {
        name: Path(path)
        for name in folder_paths.get_filename_list("checkpoints")
        if (path := folder_paths.get_full_path("checkpoints", name))
    }
    for root in map(Path, folder_paths.get_folder_paths("diffusers")):
        for index in sorted([*root.glob("*/model_index.json"), *root.glob("*/*/model_index.json")]):
            found.setdefault(f"diffusers/{index.parent.relative_to(root).as_posix()}", index.parent)
    return {**found, _DEMO_MODEL: PACK / _DEMO_MODEL}


def model_path(name: str) -> Path:
    if (path := models().get(name)) is None:
        raise SBAError(f"There is no model named {name} in models/checkpoints or models/diffusers.")
    return path
