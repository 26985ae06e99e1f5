"""What a model's name on the command line stands for: a file, a folder, or a Hugging Face id."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from ..errors import SBAError
from .folder import PARTS, check_sdxl_folder

_EXTRA = ("diffusers", "transformers", "accelerate")
_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin", ".gguf")


def is_hub_id(name: str, here: Path = Path()) -> bool:
    """Whether it is a Hub id. Not if its first folder exists: a typo is sent to no server."""
    found = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name, re.ASCII)
    return bool(found and not (here / found[1]).exists() and not name.endswith(_SUFFIXES))


def check_model(model: str | os.PathLike[str]) -> Path | None:
    """Refuse a model that cannot be loaded, without the network. Return its path if it is here."""
    if missing := [package for package in _EXTRA if not find_spec(package)]:
        raise SBAError(
            f"This needs the diffusers extra, as {missing[0]} is missing. Install it with: "
            'pip install "comfyui-sba[diffusers]"'
        )
    if isinstance(model, str) and is_hub_id(model):
        return None
    path = Path(model).expanduser() if str(model).startswith("~/") else Path(model)
    if not path.exists():
        raise SBAError(f"There is no model at {path}.")
    if path.is_dir():
        check_sdxl_folder(path)
    elif path.suffix != ".safetensors":
        raise SBAError(f"{path.name} is not a .safetensors file. Other formats can run code.")
    return path


def find_model(model: str | os.PathLike[str]) -> Path:
    """Return the model's path. An id is downloaded, but only the files that are read."""
    return check_model(model) or _download(str(model))


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    def fetched(patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(name, allow_patterns=patterns))
        except Exception as error:  # the client lets its HTTP library's own errors through
            cause = str(error).strip().partition("\n")[0]
            raise SBAError(
                f"{name} is no file or folder here, and Hugging Face did not give it. Check the "
                f"name and the connection, and for a gated model run: hf auth login ({cause})"
            ) from error

    folder = fetched(["model_index.json"])
    check_sdxl_folder(folder, name)
    settings = ["scheduler/*.json", "tokenizer*/*", *(f"{part}/config.json" for part in PARTS)]
    fetched([*settings, *(f"{part}/*.fp16*safetensors*" for part in PARTS), "*.index.fp16.json"])
    if rest := [part for part in PARTS if not any((folder / part).glob("*.fp16*.safetensors"))]:
        fetched(
            [f"{part}/*model{end}" for part in rest for end in (".safetensors*", "-*.safetensors")]
        )
    return folder
