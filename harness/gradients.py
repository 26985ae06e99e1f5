"""An adapter's gradients on a host's own layers, and under a plan, to compare the two."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sba_core import UNetAdapter
from sba_core.adapter.attachment import Attachment
from sba_core.memory.planner import Plan
from sba_core.memory.weights import load_frozen_weights
from sba_core.model.backbone import Backbone, Text
from sba_core.model.loss import Batch, Sample, backward, noised
from sba_core.settings import TrainSettings
from sba_core.training.samples import Encoded
from sba_core.training.trainer import Trainer

_FP16_SCALE = 256  # or small gradients would underflow


def in_dtype(samples: Sequence[Sample], dtype: torch.dtype) -> list[Sample]:
    return [replace(s, text=Text(*(part.to(dtype) for part in s.text))) for s in samples]


def gradients(
    backbone: Backbone,
    adapter: UNetAdapter,
    samples: Sequence[Sample],
    forward_backward: Callable[[Batch, Tensor], Tensor],
) -> list[Tensor]:
    """One flat tensor on the CPU for each stack, at fixed noise and evenly spread timesteps."""
    t = ((torch.arange(len(samples)) + 0.5) * len(backbone.schedule) / len(samples)).long()
    scale = _FP16_SCALE if backbone.dtype == torch.float16 else 1
    adapter.zero_grad(set_to_none=False)
    batch = noised(backbone, in_dtype(samples, backbone.dtype), t, torch.Generator().manual_seed(0))
    forward_backward(batch, torch.full((), float(scale), device=backbone.device))
    return [p.grad.flatten().cpu() / scale for p in adapter.parameters() if p.grad is not None]


def plain_gradients(
    backbone: Backbone, adapter: UNetAdapter, samples: Sequence[Sample]
) -> list[Tensor]:
    """On the host's own layers, keeping everything."""
    with backbone.denoising(whole=True), ExitStack() as undo:
        load_frozen_weights(undo, backbone.unet, backbone.device, backbone.dtype)
        with Attachment(adapter.to(backbone.device), backbone.unet):
            return gradients(
                backbone, adapter, samples, lambda batch, weight: backward(backbone, weight, *batch)
            )


def planned_gradients(
    backbone: Backbone, adapter: UNetAdapter, samples: Sequence[Sample], **options: Any
) -> tuple[Plan, list[Tensor]]:
    """As training computes them with these settings."""
    samples, own = in_dtype(samples, backbone.dtype), adapter.copy()
    settings = TrainSettings(batch_size=len(samples), **options)
    with Trainer(backbone, own, Encoded.holding(samples, samples[0].text), settings) as trainer:
        own.load_state_dict(adapter.state_dict())  # without the trainer's centring of the gates
        return trainer.prepare_unet(), gradients(backbone, own, samples, trainer.forward_backward)


def least_cosine(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Of the stack that agrees worst. NaN if any gradient is."""
    pairs = zip(found, expected, strict=True)
    cosines = [torch.cosine_similarity(a.double(), b.double(), 0, eps=0) for a, b in pairs]
    return float(torch.stack(cosines).min())
