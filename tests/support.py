"""Small builders that several test files share."""

import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from harness.environment import ROOT
from harness.inprocess import import_from_pack
from sba_core import UNetAdapter, train
from sba_core.adapter.lock import with_lock
from sba_core.cli import main
from sba_core.data.folder import read_dataset
from sba_core.diffusers.unet import view_of
from sba_core.model.backbone import Text
from sba_core.model.loss import Sample
from sba_core.progress import Message, TrainingProgress, ignore
from sba_core.settings import (
    AdapterSettings,
    DatasetSettings,
    ModelSettings,
)
from sba_core.training.encode import encoded
from sba_core.training.samples import Encoded

MINI = ROOT / "demo" / "mini_sdxl"
DATASET = ROOT / "demo" / "dataset"
HELD_OUT = ROOT / "demo" / "held_out"
STORED = ROOT / "tests" / "stored"
SBA = Path(sysconfig.get_path("scripts"), "sba")
CPU = torch.device("cpu")
SMALL_PICTURE = ["--steps", "4", "--cfg", "3", "--width", "64", "--height", "64"]
NEW_ADAPTER = {
    "rank": 4,
    "num_bases": 4,
    "inject_into_ffn": True,
    "inject_into_resnet": True,
    "seed": 0,
}
DOCS = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "demo" / "README.md"]


def train_arguments(output, *more):
    paths = ["--model", MINI, "--dataset", DATASET, "--output", output]
    return ["train", *map(str, paths), *map(str, more)]


def pixels(image):
    return np.array(image if isinstance(image, Image.Image) else Image.open(image), dtype=int)


def stir(module, scale=0.05, seed=0):
    """Move every parameter off its starting value, as training would."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for p in module.parameters():
            p += scale * torch.randn(p.shape, generator=generator)
    return module


def random_adapter(unet, seed=0, **settings):
    shape = AdapterSettings(**{"rank": 4, "num_bases": 3, **settings})
    return stir(UNetAdapter.create(view_of(unet), shape, seed), seed=seed)


def unet_inputs(batch=2, seed=0, dtype=torch.float32):
    """Arguments for the miniature's UNet, different for each sample."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(batch, *shape, generator=generator).to(dtype)

    sizes = torch.randint(200, (batch, 6), generator=generator)
    return {
        "sample": normal(4, 8, 12),
        "timestep": torch.randint(1000, (batch,), generator=generator),
        "encoder_hidden_states": normal(77, 64),
        "added_cond_kwargs": {"text_embeds": normal(32), "time_ids": sizes},
    }


def picture(path, size=(128, 128), colour="red", caption=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return path


def same_weights(a, b):
    pairs = zip(a.parameters(), b.parameters(), strict=True)
    return all(torch.equal(p, q) for p, q in pairs)


def random_data(*shapes):
    """For the miniature. A shape is samples, height, width and text tokens."""
    samples = [
        Sample(torch.randn(4, h, w), Text(torch.randn(text, 64), torch.randn(32)), torch.ones(6))
        for count, h, w, text in shapes
        for _ in range(count)
    ]
    return Encoded.holding(samples, samples[0].text)


def texture(size=(128, 128), seed=0):
    """Smooth, and unlike that of any other seed."""
    coarse = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def link(path, target):
    try:
        path.symlink_to(target, target_is_directory=target.is_dir())
    except OSError:
        pytest.skip("this account may not make links")
    if not path.is_symlink():
        pytest.skip("Wine only pretends to make links")


def contents(folder):
    """Every name, byte and modification time."""
    paths = [folder, *folder.rglob("*")]
    return {p: (p.is_file() and p.read_bytes(), p.stat().st_mtime_ns) for p in paths}


def read(folder, regularisation=None, roots=None, **settings):
    settings = DatasetSettings(**settings)
    return read_dataset(folder, settings, regularisation=regularisation, roots=roots)


def captions(folder, **settings):
    return {example.name: example.caption for example in read(folder, **settings).examples}


def fit(backbone, dataset, folder, listener=ignore, start=None, reused=False, **options):
    """Train `folder`/a.safetensors. Fails if it is unexpectedly `reused`, and so not trained."""
    options = {"steps": 4, "lr": 5e-3, "rank": 4, **options}
    start = start or UNetAdapter.create(backbone.unet, AdapterSettings(options["rank"]), seed=0)
    output = folder / options.pop("file", "a.safetensors")
    result = train(backbone, dataset, output, adapter=start, listener=listener, **options)
    assert result.reused == reused
    return result


def is_step(event):
    return isinstance(event, TrainingProgress) and event.loss is not None


def messages(events):
    return [event.text for event in events if isinstance(event, Message)]


class Cancelled(BaseException):
    pass


def at_step(step, action=None):
    """A listener that acts, or else cancels, once that step is done."""

    def listener(progress):
        if is_step(progress) and progress.done == step:
            if action is None:
                raise Cancelled
            action()

    return listener


def samples_of(backbone, dataset):
    with encoded(backbone, dataset) as data:
        return [item.read() for item in data.items]


@torch.inference_mode()  # as ComfyUI runs every node
def load_in_comfyui(dtype="fp32", folder=MINI):
    return import_from_pack("nodes.host.loading").load_sdxl(folder, ModelSettings(dtype))


def sample(graph, model, prompt="a red circle", **settings):
    """Sampled anew every time: CLIP ignores the spaces that defeat ComfyUI's cache."""
    sample.calls = getattr(sample, "calls", 0) + 1
    return graph.sample(model, prompt + " " * sample.calls, **{"size": 64, "steps": 3, **settings})


def saved(server, shown):
    return server.base / "output" / "sba" / shown["sba_saved"][0]["name"]


def arm(server, event, step):
    """Make the next run meet `event` in the backward pass of that step."""
    server.probe("InBackward", event=event, step=step)


def locked_adapter(pipeline, trigger, seed=0):
    adapter = random_adapter(pipeline.unet, seed)
    adapter.metadata = with_lock({}, trigger, locked=True)
    return adapter


def sampled(output, *options, model=MINI):
    line = ["sample", "--model", model, "--output", output, *SMALL_PICTURE, *options]
    assert main(list(map(str, line))) == 0
    return pixels(output) if output.exists() else None


def by_the_nodes(server, graph, model, prompt, **settings):
    node = graph.picture(graph.sample(model, prompt, 64, steps=4, scheduler="simple", **settings))
    return pixels(server.picture(server.run(graph)[node.id]))


def answer(unet, **options):
    with torch.no_grad():
        return unet(**unet_inputs(**options)).sample


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    g = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    return y, *torch.autograd.grad(y, inputs, g)


def errors(found, expected):
    return [((a - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True)]
