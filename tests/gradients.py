"""An adapter's gradients on the plain path, and under a plan."""

from dataclasses import replace

import torch

from benchmarks.gradients import plainly
from sba_core.settings import TrainSettings
from sba_core.training.backbone import Text
from sba_core.training.fitting import fitted
from sba_core.training.samples import Encoded
from sba_core.training.step import noised


def in_dtype(samples, dtype):
    return [replace(s, text=Text(*(part.to(dtype) for part in s.text))) for s in samples]


def gradients(backbone, adapter, samples, run):
    t = torch.linspace(50, 950, len(samples)).long()
    adapter.zero_grad(set_to_none=False)
    batch = noised(backbone, samples, t, torch.Generator().manual_seed(0))
    run(torch.ones((), device=backbone.device), *batch)
    return [p.grad.flatten().cpu().clone() for p in adapter.parameters()]


def plain_gradients(backbone, adapter, samples):
    with plainly(backbone, adapter) as run:
        return gradients(backbone, adapter, samples, run)


def planned_gradients(backbone, adapter, samples, **options):
    samples, settings = in_dtype(samples, backbone.dtype), TrainSettings(batch_size=4, **options)
    with fitted(backbone, adapter, Encoded.holding(samples, None), settings) as (plan, run):
        return plan, gradients(backbone, adapter, samples, run)


def least_cosine(found, expected):
    return min(torch.cosine_similarity(a, b, 0) for a, b in zip(found, expected, strict=True))
