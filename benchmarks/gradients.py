"""Compare each path's gradients with fp32 ones, on the full-size UNet with random weights.

python -m benchmarks.gradients [--resolution 512]
"""

import argparse
import re
from typing import Any

import torch
from torch import Tensor

from harness.checkpoints import add_shape_option
from harness.gradients import least_cosine, plain_gradients, planned_gradients
from harness.inprocess import import_comfyui
from sba_core import UNetAdapter
from sba_core.settings import AdapterSettings

from . import ours
from .models import Case, Models

_PATHS: dict[str, dict[str, Any]] = {
    "16 bits": {"precision": "16"},
    "16 bits, compiled, checkpointing on": {"compile": "on", "checkpointing": "on"},
    "8 bits": {"precision": "8", "compile": "off"},
    "8 bits, compiled": {"precision": "8", "compile": "on"},
}


def _gradients(
    models: Models, case: Case, dtype: torch.dtype, options: dict[str, Any] | None
) -> list[Tensor]:
    """Without `options`, on ComfyUI's own layers."""
    model = models.comfy()
    if dtype != models.dtype:
        model.set_model_compute_dtype(dtype)
    backbone, data = ours.backbone_of(model), ours.data_of(models, case, dtype)
    adapter = UNetAdapter.create(backbone.unet, AdapterSettings(), seed=0)
    generator = torch.Generator().manual_seed(0)
    for lora_B in adapter.lora_B:  # while it is zero, nothing else has a gradient
        torch.nn.init.normal_(lora_B, std=0.01, generator=generator)
    samples = [item.read() for item in data.items]
    if options is None:
        return plain_gradients(backbone, adapter, samples)
    return planned_gradients(backbone, adapter, samples, **options)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resolution", type=int, default=512)
    parser.add_argument("--only", default="", help="A regular expression for the rows.")
    add_shape_option(parser)
    case = Case((args := parser.parse_args()).resolution, 1)
    comfy = import_comfyui(cpu=not torch.cuda.is_available(), use_pytorch_cross_attention=True)
    models = Models(args.unet, comfy.model_management.get_torch_device(), torch.bfloat16)
    exact = _gradients(models, case, torch.float32, None)
    for name, options in {"Plain bf16": None, **_PATHS}.items():
        if not re.search(args.only, name):
            continue
        found = _gradients(models, case, models.dtype, options)
        whole = least_cosine([torch.cat(found)], [torch.cat(exact)])
        least = least_cosine(found, exact)
        print(f"{name}: cosine {whole:.5f}, and {least:.5f} in the worst stack", flush=True)


if __name__ == "__main__":
    main()
