"""What an adapter costs someone who only generates with it, in ComfyUI."""

import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness.inprocess import import_comfyui, import_from_pack
from sba_core.settings import AdapterSettings

from .meters import Operations, now
from .models import Case, Models


@dataclass(frozen=True)
class Sampling:
    """Of one UNet call: without an adapter, then with."""

    seconds: tuple[list[float], list[float]]
    operations: list[int]


def _new_adapter(model: Any) -> Any:
    view = import_from_pack("nodes.host.unet").view_of_model(model)
    return import_from_pack("sba_core").UNetAdapter.create(view, AdapterSettings(), seed=0)


def loading_seconds(models: Models) -> float:
    """What SBA Loader does with a file that the system has cached: the median of five."""
    core, model, times = import_from_pack("sba_core"), models.comfy(), []
    with tempfile.TemporaryDirectory() as folder:
        core.save_adapter(_new_adapter(model), path := Path(folder, "adapter.safetensors"))
        for _ in range(5):
            started = now(models.device)
            import_from_pack("nodes.host.sampling").with_adapter(model, core.load_adapter(path))
            times.append(now(models.device) - started)
    return statistics.median(times)


@torch.inference_mode()
def sampling(models: Models, case: Case, pairs: int) -> Sampling:
    management, bare = import_comfyui().model_management, models.comfy()
    adapter = _new_adapter(bare).to(models.device)
    both = bare, import_from_pack("nodes.host.sampling").with_adapter(bare, adapter)
    management.load_models_gpu([bare], force_full_load=True)
    arguments = models.comfy_arguments(case)

    def call(model: Any) -> float:
        started = now(models.device)
        model.model.diffusion_model(*arguments, transformer_options={"wrappers": model.wrappers})
        return now(models.device) - started

    result = Sampling(([], []), [])
    for model in both:
        # Inference mode would show composite operations, such as reshape, in place of their parts.
        with torch.inference_mode(False), torch.no_grad(), Operations() as operations:
            call(model)
        result.operations.append(operations.count)
    for pair in range(pairs):
        for which in (1, 0) if pair % 2 else (0, 1):
            result.seconds[which].append(call(both[which]))
    management.unload_all_models()
    return result
