"""The adapter file. See docs/file-format.md."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import torch
from blake3 import blake3
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..errors import SBAError
from ..files import atomic_write
from . import lock
from .layer import TENSOR_NAMES
from .stacked import UNetAdapter

# Format 2 is format 1 with a lock that reads words, which the first release would call damaged.
FORMATS = "1", "2"
CHECKSUM_KEY, ORIGIN_KEY = "sba_checksum", "sba_run_origin"
# Metadata that is not carried into the next file.
_OF_THE_FILE = ("sba_format", CHECKSUM_KEY, ORIGIN_KEY, "workflow", "prompt")
_LORA_MARKS = ("lora", "hada_", "lokr_")
_FLOATS = ("F64", "F32", "F16", "BF16")


def _checksum(tensors: Iterable[Tensor]) -> str:
    """Return the BLAKE3 of the tensors' bytes. They come in the order of their names."""
    digest = blake3()
    for tensor in tensors:
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return str(digest.hexdigest())


def adapter_bytes(adapter: UNetAdapter, metadata: Mapping[str, str] | None = None) -> bytes:
    if not adapter.is_finite():
        raise SBAError("The adapter holds NaN or infinite values, and was not written.")
    tensors = {
        f"{layer}.sba.{name}": tensor.float()
        for layer, named in adapter.layer_tensors().items()
        for name, tensor in named.items()
    }
    metadata = {**adapter.metadata, **(metadata or {})}
    metadata["sba_format"] = "2" if metadata.get(lock.KEY) == lock.BY_WORDS else "1"
    metadata[CHECKSUM_KEY] = _checksum(tensors[key] for key in sorted(tensors))
    return save(tensors, metadata)


def save_adapter(
    adapter: UNetAdapter, path: str | os.PathLike[str], metadata: Mapping[str, str] | None = None
) -> None:
    """Write the adapter and its metadata, updated by `metadata`. The write is all or nothing."""
    path, data = Path(path), adapter_bytes(adapter, metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    atomic_write(path, data)


class Header(NamedTuple):
    metadata: dict[str, str]
    layers: list[str]
    rank: int
    bases: int


@contextmanager
def _opened(path: Path, name: str = "") -> Iterator[tuple[Any, Header]]:
    """Open the file and check its header. Errors inside the block are given its `name`."""
    if not path.is_file():
        raise SBAError(f"There is no adapter file at {path}.")
    try:
        with safe_open(path, framework="pt") as file:
            metadata, keys = file.metadata() or {}, file.keys()
            _check_kind(metadata, keys)
            # No slice is kept: an error would hold it, and Windows could not delete the file.
            described = methodcaller("get_dtype"), methodcaller("get_shape")
            layers = _checked_layers(
                {k: [get(file.get_slice(k)) for get in described] for k in keys}
            )
            bases, rank, _ = file.get_slice(f"{layers[0]}.sba.basis_bank").get_shape()
            yield file, Header(metadata, layers, rank, bases)
    except SafetensorError as error:
        raise SBAError(
            f"{name or path.name} is cut off, or is not a safetensors file. Download or copy it "
            f"again. ({error})"
        ) from error
    except SBAError as error:
        raise SBAError(f"{name or path.name} {error}") from None


def read_header(path: Path, name: str = "") -> Header:
    with _opened(path, name) as (_, header):
        return header


def read_metadata(path: Path) -> dict[str, str]:
    """Return a safetensors file's metadata, unchecked, or nothing if it cannot be read."""
    try:
        with safe_open(path, framework="pt") as file:
            return file.metadata() or {}
    except (OSError, SafetensorError):
        return {}


def _verify_checksum(file: Any, metadata: Mapping[str, str]) -> None:
    """Refuse damaged tensors. A file that was converted to 16 bits has a checksum of others."""
    keys = sorted(file.keys())
    as_written = all(file.get_slice(key).get_dtype() == "F32" for key in keys)
    expected = metadata.get(CHECKSUM_KEY)
    if expected and as_written and expected != _checksum(map(file.get_tensor, keys)):
        raise SBAError("is damaged: it does not match its checksum. Download or copy it again.")


def verify_file(path: Path, name: str = "") -> None:
    """Check an adapter's header and checksum, without holding its tensors."""
    with _opened(path, name) as (file, header):
        _verify_checksum(file, header.metadata)


def load_adapter(path: str | os.PathLike[str]) -> UNetAdapter:
    """Read an adapter onto the CPU. The header is checked before any tensor is read."""
    with _opened(Path(path)) as (file, (metadata, layers, *_)):
        _verify_checksum(file, metadata)
        adapter = UNetAdapter(
            {x: {n: file.get_tensor(f"{x}.sba.{n}") for n in TENSOR_NAMES} for x in layers},
            {key: text for key, text in metadata.items() if key not in _OF_THE_FILE},
        )
        if not adapter.is_finite():
            raise SBAError("is damaged: it holds NaN or infinite values.")
    return adapter


def _check_kind(metadata: Mapping[str, str], keys: Iterable[str]) -> None:
    version = metadata.get("sba_format")
    if version in FORMATS:
        return
    if version is not None:
        raise SBAError(
            f"is in SBA format {version[:20]!r}, and this version reads up to {FORMATS[-1]}. "
            "Update ComfyUI-SBA."
        )
    if any(".sba." in key for key in keys):
        raise SBAError("has lost its sba_format metadata. Get the file as its trainer wrote it.")
    if any(mark in key for key in keys for mark in _LORA_MARKS):
        raise SBAError("is a LoRA, not an SBA. Put it in models/loras and use the Load LoRA node.")
    if any(key.startswith("model.diffusion_model.") for key in keys):
        raise SBAError("is a checkpoint, not an SBA. Put it in models/checkpoints.")
    raise SBAError("is not an SBA: it has no sba_format metadata.")


def _checked_layers(header: Mapping[str, Any]) -> list[str]:
    """Check every tensor's name, type and shape, and return the names of the layers."""
    shapes: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for key, (dtype, shape) in header.items():
        layer, _, name = key.rpartition(".sba.")
        if not layer or name not in TENSOR_NAMES:
            raise SBAError(f"holds a tensor that an adapter does not have: {key}.")
        if dtype not in _FLOATS:
            raise SBAError(f"stores {key} as {dtype}, not as 16-bit or wider floats.")
        shapes[layer][name] = shape
    if not shapes:
        raise SBAError("holds no layers.")

    sizes: dict[str, int] = {}
    for layer, found in shapes.items():
        axes = {
            "lora_A": ("rank", f"{layer} in"),
            "lora_B": (f"{layer} out", "rank"),
            "basis_bank": ("bases", "rank", "rank"),
            "gate.weight": ("bases", "gate input"),
            "gate.bias": ("bases",),
        }
        for name, labels in axes.items():
            if name not in found:
                raise SBAError(f"is incomplete: {layer}.sba.{name} is missing.")
            shape = found[name]
            expected = [sizes.setdefault(a, size) for a, size in zip(labels, shape, strict=False)]
            if len(shape) != len(labels) or shape != expected or 0 in shape:
                raise SBAError(
                    f"is inconsistent: {layer}.sba.{name} has the shape {shape}. All layers must "
                    "share one rank, one number of bases and one gate width."
                )
    return list(shapes)
