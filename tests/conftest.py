import copy

import pytest
import torch
from diffusers import StableDiffusionXLPipeline
from support import MINI

from harness.server import running_server


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_pipeline():
    """The miniature. Tests that change it take `pipeline` instead."""
    pipeline = StableDiffusionXLPipeline.from_pretrained(MINI, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture
def unet(shared_pipeline):
    return copy.deepcopy(shared_pipeline.unet)


@pytest.fixture(scope="session")
def new_pipeline(shared_pipeline):
    def build(dtype=torch.float32):
        parts = {
            name: copy.deepcopy(part).to(dtype) if isinstance(part, torch.nn.Module) else part
            for name, part in shared_pipeline.components.items()
        }
        return StableDiffusionXLPipeline(**parts, force_zeros_for_empty_prompt=False)

    return build


@pytest.fixture
def pipeline(new_pipeline):
    return new_pipeline()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("comfyui")) as running:
        yield running
