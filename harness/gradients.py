"""An adapter's gradients on a host's own layers, and under a plan, to compare the two."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sba_core import UNetAdapter
from sba_core.adapter.attachment import Attachment
from sba_core.frozen.weights import lend
from sba_core.settings import TrainSettings
from sba_core.training.backbone import Backbone, Text
from sba_core.training.fitting import fitted
from sba_core.training.planner import Plan
from sba_core.training.samples import Encoded, Sample
from sba_core.training.step import Backward, backward, noised

_FP16_SCALE = 256  # or small gradients would underflow


def in_dtype(samples: Sequence[Sample], dtype: torch.dtype) -> list[Sample]:
    return [replace(s, text=Text(*(part.to(dtype) for part in s.text))) for s in samples]


def gradients(
    backbone: Backbone, adapter: UNetAdapter, samples: Sequence[Sample], run: Backward
) -> list[Tensor]:
    """One flat tensor on the CPU for each stack, at fixed noise and evenly spread timesteps."""
    t = ((torch.arange(len(samples)) + 0.5) * len(backbone.schedule) / len(samples)).long()
    scale = _FP16_SCALE if backbone.dtype == torch.float16 else 1
    adapter.zero_grad(set_to_none=False)
    batch = noised(backbone, in_dtype(samples, backbone.dtype), t, torch.Generator().manual_seed(0))
    run(torch.full((), float(scale), device=backbone.device), *batch)
    return [p.grad.flatten().cpu() / scale for p in adapter.parameters() if p.grad is not None]


def plain_gradients(
    backbone: Backbone, adapter: UNetAdapter, samples: Sequence[Sample]
) -> list[Tensor]:
    """On the host's own layers, keeping everything."""
    with backbone.denoising(whole=True), ExitStack() as undo:
        lend(undo, backbone.unet, backbone.device, backbone.dtype)
        with Attachment(adapter.to(backbone.device), backbone.unet):
            return gradients(backbone, adapter, samples, partial(backward, backbone))


def planned_gradients(
    backbone: Backbone, adapter: UNetAdapter, samples: Sequence[Sample], **options: Any
) -> tuple[Plan, list[Tensor]]:
    """As training computes them with these settings."""
    samples = in_dtype(samples, backbone.dtype)
    settings = TrainSettings(batch_size=len(samples), **options)
    with fitted(backbone, adapter, Encoded.holding(samples, samples[0].text), settings) as fit:
        plan, run = fit
        return plan, gradients(backbone, adapter, samples, run)


def least_cosine(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Of the stack that agrees worst. NaN if any gradient is."""
    pairs = zip(found, expected, strict=True)
    cosines = [torch.cosine_similarity(a.double(), b.double(), 0, eps=0) for a, b in pairs]
    return float(torch.stack(cosines).min())
