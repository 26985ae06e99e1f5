"""This project's two ways to train: the nodes' own loop, and the library in a plain loop."""

from functools import cache
from typing import Any

import torch

from harness.environment import ROOT
from harness.graph import MINIATURE
from harness.inprocess import import_from_pack
from sba_core import UNetAdapter, configure_sba_optimizer, inject_sba_into_diffusers_unet
from sba_core.model.backbone import Backbone, Text
from sba_core.model.loss import Sample
from sba_core.settings import AdapterSettings, ModelSettings, TrainSettings
from sba_core.training.samples import Encoded
from sba_core.training.trainer import Trainer

from .models import Case, Models
from .turn import Turn, plain_loop


@cache
def encoders() -> tuple[Any, Any]:
    """The backbone wants a CLIP and a VAE. The miniature's stand by, unused."""
    loading = import_from_pack("nodes.host.loading")
    return loading.load_sdxl(ROOT / MINIATURE, ModelSettings())[1:]


def backbone_of(model: Any) -> Backbone:
    return import_from_pack("nodes.host.backbone").ComfyBackbone(model, *encoders())


def data_of(models: Models, case: Case, dtype: torch.dtype) -> Encoded:
    latents, context, pooled, sizes = models.inputs(case)
    texts = list(map(Text, context.to(dtype), pooled.to(dtype)))
    return Encoded.holding(list(map(Sample, latents, texts, sizes)), texts[0])


def node(turn: Turn, **options: Any) -> None:
    """What SBA Train does once its pictures and captions are encoded."""
    settings = TrainSettings(steps=turn.steps, batch_size=turn.case.batch, **options)
    backbone = backbone_of(turn.models.comfy())
    data = data_of(turn.models, turn.case, backbone.dtype)
    adapter = UNetAdapter.create(backbone.unet, AdapterSettings(), seed=0)
    with Trainer(backbone, adapter, data, settings) as trainer:
        plan = trainer.prepare_unet()
        turn.result.predicted_bytes, turn.result.note = plan.peak, plan.describe(settings)
        turn.tick()
        for _ in range(turn.steps):
            trainer.train_step()
            turn.tick()


def library(turn: Turn) -> None:
    unet = turn.models.diffusers()
    inject_sba_into_diffusers_unet(unet)
    plain_loop(turn, unet, configure_sba_optimizer(unet))
