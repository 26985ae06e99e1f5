"""The run state file, format 1. See docs/file-format.md."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from ..errors import SBAError
from ..model.hashing import hash_weights
from ..settings import MAX_STEPS
from .resume_key import ResumeKey, digest_of
from .run_folder import folder_name

FORMAT = "1"


@dataclass(frozen=True)
class RunHeader:
    name: str  # that the user gave the run
    stem: str  # of the file that it will be saved as
    step: int
    resume_key: ResumeKey
    folder: str  # the name of the folder that it was written in
    first_steps: int  # the run's length when it began, before any raising of `steps`

    def checksummed(self) -> dict[str, Any]:
        return {"name": self.name, "stem": self.stem, "step": self.step, "recipe": self.resume_key}


def state_bytes(header: RunHeader, tensors: Mapping[str, Tensor]) -> bytes:
    metadata = {
        "sba_run_format": FORMAT,
        "run": json.dumps(header.checksummed()),
        "checksum": hash_weights(header.checksummed(), tensors).digest,
        "folder": header.folder,
        "first_steps": str(header.first_steps),
    }
    return save(dict(tensors), metadata)


def _parse(metadata: Mapping[str, str]) -> RunHeader:
    run = json.loads(metadata["run"])
    name, stem, step, key = (run[field] for field in ("name", "stem", "step", "recipe"))
    if list(map(type, (name, stem, step, key, key["steps"]))) != [str, str, int, dict, int]:
        raise TypeError
    first_steps = int(metadata.get("first_steps", key["steps"]))
    if not 0 < first_steps <= MAX_STEPS:
        raise ValueError
    folder = metadata.get("folder", folder_name(stem, digest_of(name, key)))
    return RunHeader(name, stem, step, key, folder=folder, first_steps=first_steps)


def _read(path: Path) -> tuple[RunHeader, str]:
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
        version = metadata["sba_run_format"]
        if version == FORMAT:
            return _parse(metadata), metadata["checksum"]
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise SBAError(f"{path.name} is damaged") from error
    raise SBAError(f"{path.name} is in run format {version[:20]!r}; update ComfyUI-SBA to use it")


def read_run_header(path: Path) -> RunHeader:
    return _read(path)[0]


def read_state(path: Path) -> dict[str, Tensor]:
    """Return the tensors, once they are known to match the checksum."""
    header, checksum = _read(path)
    try:
        tensors = load(path.read_bytes())  # not mapped: Windows could then not delete the file
    except (OSError, SafetensorError, KeyError) as error:
        raise SBAError(f"{path.name} is damaged") from error
    if hash_weights(header.checksummed(), tensors).digest != checksum:
        raise SBAError(f"{path.name} is damaged")
    return tensors
