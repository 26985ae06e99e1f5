"""The two kinds of adapter, trained on the same batches under the same schedule."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from peft import LoraConfig

from sba_core.adapter.stacked import UNetAdapter
from sba_core.adapter.unet import select_layers
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.model.loss import noised, sample_losses
from sba_core.optim.schedule import lr_factor
from sba_core.settings import AdapterSettings, TrainSettings
from sba_core.training.batches import batches
from sba_core.training.samples import Encoded
from sba_core.training.trainer import Trainer


@dataclass
class Learned:
    backbone: DiffusersBackbone  # with a LoRA in it, or bare
    adapter: UNetAdapter | None = None
    parameters: int = 0
    curve: list[tuple[float, float]] = field(default_factory=list)  # seconds, held-out loss


Learner = Callable[
    [Learned, Encoded, TrainSettings, int], AbstractContextManager[Callable[[], Any]]
]


def new_backbone(pipeline: Any) -> DiffusersBackbone:
    (own := copy.copy(pipeline)).unet = copy.deepcopy(pipeline.unet)
    return DiffusersBackbone(own, torch.device("cpu"))


@contextmanager
def sba(
    learned: Learned, data: Encoded, settings: TrainSettings, rank: int
) -> Iterator[Callable[[], Any]]:
    """As SBA Train and `sba train` do it."""
    backbone = learned.backbone
    learned.adapter = UNetAdapter.create(backbone.unet, AdapterSettings(rank), settings.seed)
    learned.parameters = sum(p.numel() for p in learned.adapter.parameters())
    with Trainer(backbone, learned.adapter, data, settings) as trainer:
        trainer.prepare_unet()
        yield trainer.train_step


@contextmanager
def lora(
    learned: Learned, data: Encoded, settings: TrainSettings, rank: int
) -> Iterator[Callable[[], Any]]:
    """PEFT's, on the same layers, with AdamW."""
    backbone, generator = learned.backbone, torch.manual_seed(settings.seed)
    unet: Any = backbone.unet.module
    layers = select_layers(backbone.unet, AdapterSettings())
    unet.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=layers))
    trained = [p for p in unet.parameters() if p.requires_grad]
    learned.parameters = sum(p.numel() for p in trained)
    optimizer = torch.optim.AdamW(trained, settings.lr, fused=True)
    stream = enumerate(batches(data, settings))

    def step() -> None:
        done, draws = next(stream)
        t = torch.randint(len(backbone.schedule), (len(draws),), generator=generator)
        batch = noised(backbone, [draw.read() for draw in draws], t, generator)
        sample_losses(backbone, batch).mean().backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.param_groups[0]["lr"] = settings.lr * lr_factor(done, settings)
        optimizer.step()
        optimizer.zero_grad()

    yield step


def learn(
    learner: Learner,
    pipeline: Any,
    data: Encoded,
    settings: TrainSettings,
    rank: int,
    held_out_loss: Callable[[DiffusersBackbone], float],
    looks: int,
) -> Learned:
    """The clock runs only during steps."""
    learned, seconds, steps = Learned(new_backbone(pipeline)), 0.0, iter(range(settings.steps))
    with learner(learned, data, settings, rank) as step:
        while some := list(islice(steps, -(-settings.steps // looks))):
            started = time.perf_counter()
            for _ in some:
                step()
            seconds += time.perf_counter() - started
            learned.curve.append((seconds, held_out_loss(learned.backbone)))
    return learned
