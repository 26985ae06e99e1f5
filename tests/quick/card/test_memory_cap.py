"""The cap on memory under cudaMallocAsync, where torch's own counts only the bytes in use."""

import pytest
import torch
from support import random_adapter, random_data

from harness import simulated_card
from harness.gradients import gradients
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.settings import TrainSettings
from sba_core.training.trainer import Trainer

pytestmark = pytest.mark.card("--cuda-malloc-async")


def test_the_pool_is_held_to_the_limit_in_the_trial_and_in_the_run(new_pipeline, unet):
    if not (card := simulated_card.installed):
        pytest.skip("only the simulated card's pool can be made wasteful")
    held, adapter = random_data((2, 32, 32, 77)), random_adapter(unet)
    samples = [item.read() for item in held.items]

    def fitting(limit):
        backbone = DiffusersBackbone(new_pipeline(), torch.device("cuda"))
        settings = TrainSettings(batch_size=2, memory_limit=limit / 1e9)
        return backbone, Trainer(backbone, adapter, held, settings)

    with fitting(0)[1] as trainer:
        roomy = trainer.prepare_unet()
        limit = 1.15 * roomy.peak
    card.pool_waste = 40
    backbone, limited = fitting(limit)
    with limited as trainer:
        plan, run = trainer.prepare_unet(), trainer.forward_backward
        assert plan.peak < roomy.peak
        assert torch.cuda.memory_reserved() <= limit

        card.pool_waste = 400  # it fragments in one step
        gradients(backbone, adapter, samples, run)
        assert torch.cuda.memory_reserved() > limit
        card.pool_waste = 40
        gradients(backbone, adapter, samples, run)
        assert torch.cuda.memory_reserved() <= limit
