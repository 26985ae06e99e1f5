import copy
import gc
import os
from itertools import count

import pytest
import torch
from diffusers import StableDiffusionXLPipeline, UNet2DConditionModel
from support import CPU, DATASET, MINI, load_in_comfyui, random_adapter, read, samples_of

from harness.checkpoints import NARROW_UNET, write_checkpoint, write_miniature
from harness.inprocess import import_from_pack
from harness.page import Tab, chromium
from harness.server import running_server
from sba_core import save_adapter
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.settings import DTYPES

_SEEDS = count(200)
pytest_plugins = ["on_card"]
pytest.register_assert_rewrite("on_page", "runs", "twins", "walk")


def pytest_xdist_auto_num_workers():
    """A core for each. Tests would take a real card's memory from each other, so it gets none."""
    workers = 0 if torch.cuda.is_available() else min(os.cpu_count(), 4)
    if workers:
        os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count() // workers))
    return workers


def pytest_collection_finish():
    """Every run collects garbage, which would otherwise walk through all that was imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _not_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SBA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("SBA_CACHE_GB", raising=False)
        yield


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty disk cache of the test's own."""
    monkeypatch.setenv("SBA_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture(scope="session")
def shared_pipeline():
    """The miniature. Tests that change it take `pipeline` instead."""
    pipeline = StableDiffusionXLPipeline.from_pretrained(MINI, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture
def unet(shared_pipeline):
    return copy.deepcopy(shared_pipeline.unet).requires_grad_()  # a backbone may have frozen it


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
def extra_root(tmp_path_factory):
    """A folder that the server's extra_model_paths.yaml lists under `datasets`."""
    return tmp_path_factory.mktemp("pictures")


@pytest.fixture(scope="session")
def server(tmp_path_factory, extra_root):
    """On the CPU even beside a card, as the tests' tolerances are those of fp32."""
    base = tmp_path_factory.mktemp("comfyui")
    (paths := base / "paths.yaml").write_text(f"pictures:\n  datasets: '{extra_root}'\n", "utf-8")
    with running_server(
        base, "--cpu", "--extra-model-paths-config", str(paths), probes=True
    ) as running:
        yield running


@pytest.fixture(scope="session")
def narrow_checkpoint(server):
    """A single file of SDXL's layout, with random weights, that the server lists."""
    write_checkpoint(path := server.base / "models/checkpoints/narrow.safetensors", NARROW_UNET)
    return path


@pytest.fixture(scope="session")
def miniature_checkpoint(tmp_path_factory):
    write_miniature(path := tmp_path_factory.mktemp("checkpoint") / "miniature.safetensors")
    return path


@pytest.fixture(params=["diffusers", "comfyui"])
def new_backbone(request, new_pipeline):
    """The miniature in each host."""

    def build(dtype="fp32"):
        if request.param == "comfyui":
            return import_from_pack("nodes.host.backbone").ComfyBackbone(*load_in_comfyui(dtype))
        return DiffusersBackbone(new_pipeline(getattr(torch, DTYPES[dtype])), CPU)

    return build


@pytest.fixture(scope="module")
def browser():
    if os.name == "nt" and "WINEPREFIX" in os.environ:
        pytest.skip("Playwright does not run under Wine")
    with chromium() as running:
        yield running


@pytest.fixture
def new_tab(browser, server):
    """No test of the page passes with an error from the pack in the console."""
    tabs = []

    def open_tab(on=server, **look):
        tabs.append(Tab(browser, on, **look))
        return tabs[-1]

    yield open_tab
    for tab in tabs:
        tab.context.close()
    errors = [error for tab in tabs for error in tab.errors]
    assert not errors, "\n".join(errors)


@pytest.fixture(params=["canvas, dark", "vue, light"])
def tab(request, new_tab):
    """In each of the two node renderers."""
    renderer, theme = request.param.split(", ")
    return new_tab(vue=renderer == "vue", theme=theme)


@pytest.fixture(scope="session")
def data(new_pipeline):
    """Four encoded samples of the demo's."""
    backbone = DiffusersBackbone(new_pipeline(), CPU)
    return samples_of(backbone, read(DATASET))[:4]


@pytest.fixture
def write_adapter(shared_pipeline, server):
    """An adapter like no other, by default among the server's."""

    def write(folder=server.base / "models" / "sba", **metadata):
        path = folder / f"shared_{(seed := next(_SEEDS))}.safetensors"
        save_adapter(random_adapter(shared_pipeline.unet, seed), path, metadata)
        return path

    return write


@pytest.fixture
def reshaped(new_pipeline):
    """A backbone with another UNet than the miniature's."""

    def build(config, device="cpu", dtype=torch.float32):
        pipeline = new_pipeline()
        with torch.device(device):
            pipeline.unet = UNet2DConditionModel.from_config(config).to(dtype)
        return DiffusersBackbone(pipeline, torch.device("cuda") if device == "meta" else CPU)

    return build
