"""The run state file, format 1. See docs/file-format.md."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from ..errors import SBAError
from .identity import identity
from .recipe import Recipe

FORMAT = "1"
SUFFIX = ".sba-run"


@dataclass(frozen=True)
class RunHeader:
    name: str  # that the user gave the run
    stem: str  # of the file that it will be saved as
    step: int
    recipe: Recipe

    def checksum(self, tensors: Mapping[str, Tensor]) -> str:
        return identity(vars(self), tensors).digest


def state_bytes(header: RunHeader, tensors: Mapping[str, Tensor]) -> bytes:
    metadata = {"run": json.dumps(vars(header)), "checksum": header.checksum(tensors)}
    return save(dict(tensors), {"sba_run_format": FORMAT, **metadata})


def _read(path: Path) -> tuple[RunHeader, str]:
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
        version = metadata["sba_run_format"]
        if version == FORMAT:
            header = RunHeader(**json.loads(metadata["run"]))
            if list(map(type, vars(header).values())) != [str, str, int, dict]:
                raise TypeError
            return header, metadata["checksum"]
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise SBAError(f"{path.name} is damaged") from error
    raise SBAError(f"{path.name} is in run format {version[:20]!r}; update ComfyUI-SBA to use it")


def read_run_header(path: Path) -> RunHeader:
    return _read(path)[0]


def read_state(path: Path) -> dict[str, Tensor]:
    header, checksum = _read(path)
    try:
        tensors = load(path.read_bytes())  # not mapped: Windows could then not delete the file
    except (OSError, SafetensorError, KeyError) as error:
        raise SBAError(f"{path.name} is damaged") from error
    if header.checksum(tensors) != checksum:
        raise SBAError(f"{path.name} is damaged")
    return tensors
