"""Each way to train on a card, against fp32 on the CPU, with the miniature."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness.environment import ROOT
from harness.gradients import least_cosine, plain_gradients, planned_gradients
from harness.graph import MINIATURE
from harness.inprocess import import_from_pack
from sba_core import UNetAdapter
from sba_core.data.cache import DiskCache
from sba_core.data.folder import read_dataset
from sba_core.model.backbone import Backbone
from sba_core.settings import AdapterSettings, DatasetSettings, ModelSettings
from sba_core.training.encode import encoded

from .report import Row, SkippedError, attempt, require

_LEAST_COSINE = 0.98
# The model's dtype, and training's settings. Graphs come last: a failed capture spoils the process.
EAGER: dict[str, tuple[str, dict[str, Any]]] = {
    "16 bits": ("auto", {}),
    "fp16, as Load Checkpoint gives": ("fp16", {}),
    "checkpointing": ("auto", {"checkpointing": "on"}),
    "8 bits": ("auto", {"precision": "8"}),
    "CUDA graphs": ("auto", {"cuda_graphs": True, "checkpointing": "on"}),
    "8 bits in CUDA graphs": ("auto", {"cuda_graphs": True, "precision": "8"}),
}
COMPILED: dict[str, tuple[str, dict[str, Any]]] = {
    "compiled": ("auto", {"compile": "on"}),
    "8 bits, compiled": ("auto", {"compile": "on", "precision": "8"}),
    "8 bits, compiled, in CUDA graphs": (
        "auto",
        {"compile": "on", "precision": "8", "cuda_graphs": True},
    ),
}


@torch.inference_mode()  # as ComfyUI runs every node
def _miniature(dtype: str, on_cpu: bool = False) -> Backbone:
    load = import_from_pack("nodes.host.loading").load_sdxl
    model, clip, vae = load(ROOT / MINIATURE, ModelSettings(dtype))
    if on_cpu:
        model.load_device = torch.device("cpu")
    return import_from_pack("nodes.host.backbone").ComfyBackbone(model, clip, vae)


def compare(paths: dict[str, tuple[str, dict[str, Any]]], scratch: Path) -> Iterator[Row]:
    exact = _miniature("fp32", on_cpu=True)
    dataset = read_dataset(ROOT / "demo/dataset", DatasetSettings(), cache=DiskCache(scratch))
    with encoded(exact, dataset) as data:
        samples = [item.read() for item in data.items[:4]]
    adapter = UNetAdapter.create(exact.unet, AdapterSettings(), seed=0)
    generator = torch.Generator().manual_seed(0)
    for lora_B in adapter.lora_B:  # while it is zero, nothing else has a gradient
        torch.nn.init.normal_(lora_B, std=0.05, generator=generator)
    expected = plain_gradients(exact, adapter, samples)

    def check(dtype: str, options: dict[str, Any]) -> str:
        backbone = _miniature(dtype)
        plan, found = planned_gradients(backbone, adapter.copy(), samples, **options)
        if "compile" in options and not plan.compiled:
            raise SkippedError("torch.compile does not work here. It needs Triton.")
        cosine, computed = least_cosine(found, expected), str(backbone.dtype).removeprefix("torch.")
        details = f"cosine {cosine:.4f} with the CPU's, in {computed}"
        details += ", with integer matmuls" if plan.integers else ""
        require(cosine >= _LEAST_COSINE, details)
        return details

    for name, path in paths.items():
        yield attempt(f"Gradients: {name}", partial(check, *path))
