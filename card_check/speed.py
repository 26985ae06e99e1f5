"""The time and memory of a training step with default settings, on random weights."""

import statistics
import time
from collections.abc import Mapping
from typing import Any

import torch

from benchmarks import ours
from benchmarks.models import Case, Models
from harness.inprocess import import_comfyui
from sba_core import UNetAdapter
from sba_core.diffusers.dtypes import dtypes_for
from sba_core.settings import AdapterSettings, ModelSettings, TrainSettings
from sba_core.training.trainer import Trainer

_STEPS, _SECONDS = 10, 30  # whichever comes first


def time_step(unet: Mapping[str, Any], resolution: int) -> str:
    device = import_comfyui().model_management.get_torch_device()
    dtypes, case = dtypes_for(ModelSettings(), device), Case(resolution, 1)
    models = Models(unet, device, dtypes.weights)
    model, weights = models.comfy(), sum(weight.numel() for weight in models.weights.values())
    models.weights.clear()  # or RAM would hold them twice, once they come back from the card
    if dtypes.compute != dtypes.weights:
        model.set_model_compute_dtype(dtypes.compute)
    backbone, data = ours.backbone_of(model), ours.data_of(models, case, dtypes.compute)
    adapter = UNetAdapter.create(backbone.unet, AdapterSettings(), seed=0)
    settings, seconds = TrainSettings(steps=_STEPS), list[float]()
    with Trainer(backbone, adapter, data, settings) as trainer:
        plan = trainer.prepare_unet()  # whose trial step warms up
        while len(seconds) < _STEPS and sum(seconds) < _SECONDS:
            started = time.perf_counter()
            trainer.train_step()  # which waits for the card, to read its loss
            seconds.append(time.perf_counter() - started)
    return (
        f"{statistics.median(seconds):.3g} s, the median of {len(seconds)}, at {case}, with "
        f"{weights / 1e9:.2f} billion random weights. {plan.describe(settings)} "
        f"The peak was {torch.cuda.max_memory_reserved(device) / 1e9:.3g} GB."
    )
