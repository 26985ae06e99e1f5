"""Training on a card."""

import pytest
import torch
from gradients import least_cosine, plain_gradients, planned_gradients
from support import (
    CPU,
    random_adapter,
)

from sba_core.diffusers.backbone import DiffusersBackbone

pytestmark = pytest.mark.card


@pytest.mark.parametrize("precision", ["16", "8"])
@pytest.mark.parametrize(
    "options", [{}, {"compile": "on"}, {"cuda_graphs": True, "checkpointing": "on"}]
)
def test_a_card_gives_the_cpus_gradients(new_pipeline, unet, data, precision, options):
    adapter = random_adapter(unet)
    expected = plain_gradients(DiffusersBackbone(new_pipeline(), CPU), adapter, data)
    backbone = DiffusersBackbone(new_pipeline(), torch.device("cuda"))
    _, found = planned_gradients(backbone, adapter, data, precision=precision, **options)
    assert least_cosine(found, expected) >= 0.99
