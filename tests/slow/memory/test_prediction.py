"""The planner's predicted peak against the measured one."""

import gc

import pytest
from support import (
    CPU,
    random_data,
)

from benchmarks.meters import Allocations, Operations
from sba_core import UNetAdapter
from sba_core.settings import AdapterSettings, TrainSettings
from sba_core.training.trainer import Trainer


@pytest.mark.parametrize(
    ("shape", "adapter", "options"),
    [
        ((3, 40, 56, 77), {}, {}),
        ((1, 72, 40, 231), {"rank": 64}, {"checkpointing": "on", "optimizer": "adamw", "ema": 0.9}),
        ((2, 56, 48, 77), {"inject_into_ffn": True}, {"precision": "8", "compile": "off"}),
        ((2, 48, 64, 154), {"inject_into_resnet": True}, {"memory_limit": 0.2, "accumulation": 2}),
    ],
)
def test_the_predicted_peak_is_within_a_tenth(reshaped, unet, shape, adapter, options):
    wider = {"block_out_channels": [64, 128, 256], "transformer_layers_per_block": [1, 2, 3]}
    backbone, held = reshaped({**unet.config, **wider}), random_data(shape)
    settings = TrainSettings(steps=2, batch_size=shape[0], **options)
    gc.collect()  # or what an earlier test has left would be subtracted
    with Allocations(CPU) as memory:
        trained = UNetAdapter.create(backbone.unet, AdapterSettings(**adapter))
        with Trainer(backbone, trained, held, settings) as trainer:
            in_ram = sum(t.nbytes for t in trainer._snapshot.values())  # and so not on a card
            plan = trainer.prepare_unet()
            with Operations(backbone.unet.module.parameters()) as watched:
                trainer.train_step(), trainer.train_step()
    assert plan.peak == pytest.approx(memory.peak - in_ram + watched.bytes_read, rel=0.1)
    assert bool(plan.recompute.norms) == bool({"memory_limit", "checkpointing"} & set(options))
