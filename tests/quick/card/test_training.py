"""Training on a card, in both hosts, with torch's own allocator."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from support import CPU, MINI, fit, load_in_comfyui, random_adapter, random_data, read, texture
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from harness import simulated_card
from harness.gradients import in_dtype, least_cosine, plain_gradients, planned_gradients
from harness.inprocess import import_comfyui, import_from_pack
from sba_core import SBAError, UNetAdapter
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.diffusers.pictures import pictures
from sba_core.progress import ignore
from sba_core.settings import (
    AdapterSettings,
    ModelSettings,
    SampleSettings,
    SteerSettings,
    TrainSettings,
)
from sba_core.training.samples import Encoded
from sba_core.training.trainer import Trainer

pytestmark = pytest.mark.card
CUDA = torch.device("cuda", 0)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def backbone_in(host, dtype="auto"):
    if host == "comfyui":
        return import_from_pack("nodes.host.backbone").ComfyBackbone(*load_in_comfyui(dtype))
    return DiffusersBackbone.load(MINI, ModelSettings(dtype))


@pytest.fixture(params=["diffusers", "comfyui"])
def host(request):
    return request.param


@pytest.mark.parametrize("precision", ["16", "8"])
@pytest.mark.parametrize(
    "options", [{}, {"compile": "on"}, {"cuda_graphs": True, "checkpointing": "on"}]
)
def test_a_card_gives_the_cpus_gradients(new_pipeline, unet, data, precision, options):
    adapter = random_adapter(unet)
    expected = plain_gradients(DiffusersBackbone(new_pipeline(), CPU), adapter, data)
    backbone = DiffusersBackbone(new_pipeline(), CUDA)
    _, found = planned_gradients(backbone, adapter, data, precision=precision, **options)
    assert least_cosine(found, expected) >= 0.99


@pytest.fixture
def posing_as(monkeypatch):
    """Make torch describe the card as another. A name that begins with gfx is a Radeon's."""

    def pose(name, major):
        memory = {"total_memory": 6 * 2**30, "minor": 5}
        card = SimpleNamespace(name=name, gcnArchName=name, major=major, **memory)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _=None: card)
        if name.startswith("gfx"):
            monkeypatch.setattr(torch.version, "hip", "7.0")

    return pose


@pytest.mark.parametrize(
    ("name", "major", "stored", "computed"),
    [
        ("NVIDIA GeForce RTX 3060", 8, BF16, BF16),
        ("NVIDIA GeForce RTX 2060", 7, FP16, FP16),
        ("NVIDIA GeForce GTX 1660 Ti", 7, FP16, FP32),
        ("NVIDIA T1000", 7, FP16, FP32),
        ("gfx1030", 10, FP16, FP16),
        ("gfx1100", 11, BF16, BF16),
    ],
)
def test_auto_gives_each_card_formats_that_fit_and_work(
    posing_as, host, name, major, stored, computed
):
    posing_as(name, major)
    backbone = backbone_in(host)
    assert {p.dtype for p in backbone.unet.module.parameters()} == {stored}
    assert backbone.dtype == computed


def test_bf16_keeps_its_range_on_a_card_without_it(posing_as, host):
    """Or it would be no remedy for an overflow."""
    posing_as("NVIDIA GeForce RTX 2060", 7)
    backbone = backbone_in(host, "bf16")
    assert {p.dtype for p in backbone.unet.module.parameters()} == {BF16}
    assert backbone.dtype == {"comfyui": FP32, "diffusers": BF16}[host]


def test_weights_stored_in_16_bits_train_and_sample_in_fp32(
    posing_as, monkeypatch, host, new_pipeline, unet, data
):
    adapter = random_adapter(unet)
    expected = plain_gradients(DiffusersBackbone(new_pipeline(), CPU), adapter, data)
    posing_as("NVIDIA GeForce GTX 1660", 7)
    backbone = backbone_in(host)
    monkeypatch.undo()
    if host == "diffusers":
        small = SampleSettings("a red circle", width=64, height=64, steps=2)
        (picture,) = pictures(backbone, [(adapter.copy(), 1.0)], small, SteerSettings(), ignore)
        assert picture.convert("L").entropy() > 2
    assert least_cosine(planned_gradients(backbone, adapter, data)[1], expected) > 0.9999


@pytest.mark.parametrize(("dtype", "advised"), [("fp16", True), ("bf16", False)])
def test_bf16_is_advised_only_where_it_would_help(tmp_path, dtype, advised):
    backbone = backbone_in("diffusers", dtype)
    backbone.unet.module.conv_out.bias.fill_(torch.nan)
    texture((64, 64)).save(tmp_path / "a.png")
    with pytest.raises(SBAError, match="not a number") as raised:
        fit(backbone, read(tmp_path), tmp_path / "out")
    assert ("dtype to bf16" in str(raised.value)) == advised


class Dispatched(TorchDispatchMode):
    """Each operator, with whether matmuls were summing in fp16 as it ran."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        self.seen.add((func.__name__, torch.backends.cuda.matmul.allow_fp16_accumulation))
        return func(*args, **(kwargs or {}))


def test_the_fast_launcher_changes_neither_autos_format_nor_trainings_sums(
    request, monkeypatch, unet, data
):
    monkeypatch.setattr(import_comfyui().model_management, "PRIORITIZE_FP16", True)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(lambda: setattr(matmul, "allow_fp16_accumulation", False))
    matmul.allow_fp16_accumulation = True
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    assert backbone_in("comfyui").dtype == (BF16 if has_bf16 else FP16)
    backbone = backbone_in("comfyui", "fp16")
    with Dispatched() as dispatched:
        planned_gradients(backbone, random_adapter(unet), data)
    assert {in_fp16 for name, in_fp16 in dispatched.seen if name == "addmm.default"} == {False}
    assert matmul.allow_fp16_accumulation


def test_training_leaves_cudnns_attention_out_where_it_comes_first(host, monkeypatch, unet, data):
    """As on Windows, whose torch has no flash attention."""
    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    monkeypatch.setattr(import_comfyui().ops, "SDPA_BACKEND_PRIORITY", order)
    backbone, x = backbone_in(host, "fp16"), torch.ones(1, 2, 64, 32, device=CUDA, dtype=FP16)
    with sdpa_kernel(order, set_priority=True), Dispatched() as dispatched:
        planned_gradients(backbone, random_adapter(unet), data, checkpointing="on")
        in_training = {name for name, _ in dispatched.seen if "attention" in name}
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert in_training and all("efficient" in name for name in in_training)
    assert any("cudnn_attention" in name for name, _ in dispatched.seen)


@pytest.mark.parametrize("checkpointing", ["on", "off"])
def test_without_fused_attention_the_plan_counts_the_scores(new_pipeline, checkpointing):
    """As on an older Radeon."""
    held, peaks = random_data((2, 64, 64, 77)), []
    settings = TrainSettings(batch_size=2, checkpointing=checkpointing)
    for kernels in (nullcontext(), sdpa_kernel(SDPBackend.MATH)):
        backbone = DiffusersBackbone(new_pipeline(), CUDA)
        adapter = UNetAdapter.create(backbone.unet, AdapterSettings())
        backbone.free_memory()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with kernels, Trainer(backbone, adapter, held, settings) as trainer:
            plan = trainer.prepare_unet()
            peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] > 1.5 * peaks[0]
    assert 0.9 * peaks[1] < plan.peak < 1.25 * peaks[1]


def test_a_step_waits_for_the_card_only_to_read_its_loss(host, unet, data):
    if not (card := simulated_card.installed):
        pytest.skip("only the simulated card counts waits")
    backbone, adapter, settings = backbone_in(host), random_adapter(unet), TrainSettings(steps=2)
    samples = in_dtype(data, backbone.dtype)
    held = Encoded.holding(samples, samples[0].text)
    with Trainer(backbone, adapter, held, settings) as trainer:
        trainer.prepare_unet()
        before = card.waits
        trainer.train_step()
        assert card.waits == before + 1


def test_a_run_in_cuda_graphs_is_refused_at_its_start_or_finishes(tmp_path):
    """Validation needs memory beside the graphs' pool."""
    if not simulated_card.installed:
        pytest.skip("these limits leave no room for cuDNN's and cuBLAS's workspaces")
    (folder := tmp_path / "pictures").mkdir()
    for seed in range(4):
        texture((384, 384), seed).save(folder / f"{seed}.png")

    def run(limit):
        settings = {"steps": 1, "batch_size": 4, "cuda_graphs": True, "memory_limit": limit}
        return fit(backbone_in("diffusers"), read(folder), tmp_path / str(limit), **settings)

    assert "With CUDA graphs" in " ".join(run(0.1).notes)
    with pytest.raises(SBAError, match=r"does not fit.*turn cuda_graphs off"):
        run(0.04)
