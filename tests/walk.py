"""A seeded random walk of what users do in one server on a card.

After each action, the result must be what a server gives that has only just loaded the checkpoint.
"""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, replace
from random import Random

import pytest
import torch
from on_card import card_to_simulate
from safetensors.torch import load_file, save_file
from support import arm, locked_adapter, pixels, random_adapter, saved, texture

from harness.graph import Graph
from harness.server import WorkflowError, running_server
from sba_core import load_adapter, save_adapter

CHECKPOINT = "miniature.safetensors"
PROMPT = "zwx, a red circle"
ADAPTERS = ("open", "locked")
# Too little for ComfyUI to keep any weight on the card, and enough to train the miniature.
LEFT_BY_OTHERS = 10**9
_LEFT_BY_COMFYUI = 1024  # dynamic VRAM never unloads CLIP's two logit scales
ROUNDING = 0.1  # of a result, where it cannot be exact


@contextmanager
def card_server(base, checkpoint, pipeline, *flags, **model):
    """With the miniature as a single file, two adapters, a LoRA and a folder of pictures."""
    simulated = card_to_simulate(**model)
    with running_server(base, *flags, probes=True, simulated=simulated) as server:
        shutil.copy(checkpoint, base / "models" / "checkpoints" / CHECKPOINT)
        save_adapter(random_adapter(pipeline.unet, 1), base / "models/sba/open.safetensors")
        save_adapter(locked_adapter(pipeline, "zwx", 2), base / "models/sba/locked.safetensors")
        (base / "models" / "loras").mkdir()
        save_file(_lora(pipeline.unet), base / "models/loras/style.safetensors")
        (base / "input" / "two").mkdir()
        for seed in range(2):
            texture((64, 64), seed).save(base / "input" / "two" / f"{seed}.png")
        server.is_simulated = bool(simulated)
        yield server


def _lora(unet):
    """It changes the time embedding too, as the LoRAs for few steps do."""
    generator, lora = torch.Generator().manual_seed(0), {}
    for name, layer in unet.named_modules():
        if name.endswith(("to_v", "ff.net.2", "time_embedding.linear_2")):
            shapes = {"down": (2, layer.in_features), "up": (layer.out_features, 2)}
            for part, shape in shapes.items():
                key = f"lora_unet_{name.replace('.', '_')}.lora_{part}.weight"
                lora[key] = 0.1 * torch.randn(shape, generator=generator)
    return lora


def distance(ours, theirs):
    return float((ours.double() - theirs).norm() / theirs.double().norm())


@dataclass(frozen=True)
class Job:
    """One workflow. `kind` names the method that runs it and gives its result, as tensors."""

    kind: str = "sample"
    stock: bool = True  # Load Checkpoint, or else SBA Load SDXL
    lora: bool = False
    adapter: str = "open"
    seed: int = 0

    def run(self, server):
        graph = Graph(CHECKPOINT, self.stock)
        model = graph.model
        if self.lora:
            inputs = {"lora_name": "style.safetensors", "strength_model": 2.0}
            model = graph.add("LoraLoaderModelOnly", model=model, **inputs)[0]
        loader = graph.load_and_route(f"{self.adapter}.safetensors", 6.0, model)
        return getattr(self, self.kind)(server, graph, model, loader)

    def _sampled(self, graph, model, **settings):
        # From pure noise, the first step would magnify rounding fourteen times.
        settings = {"steps": 2, "seed": self.seed, "denoise": 0.4, **settings}
        latent = graph.sample(model, PROMPT, 64, **settings)
        graph.run_again(latent[0])
        return latent

    def _latent(self, server, graph, latent):
        node = graph.add("SaveLatent", samples=latent, filename_prefix="walk")
        shown = server.run(graph)
        return load_file(server.file(shown[node.id]["latents"][0]))["latent_tensor"], shown

    def sample(self, server, graph, _, loader):
        return self._latent(server, graph, self._sampled(graph, loader[0]))[:1]

    def second_ksampler(self, server, graph, model, loader):
        """The same adapter again, on another branch and steered."""
        first = self._sampled(graph, loader[0])
        other = graph.add("SBAApply", model=model, adapter=loader[1], strength=3.0, up=0.5)[0]
        second = self._sampled(graph, other, latent_image=first)
        return self._latent(server, graph, second)[:1]

    def train(self, server, graph, model, loader):
        """A new adapter over the loaded one, or with seed 1 the loaded one further, in graphs."""
        further = {"adapter": loader[1], "cuda_graphs": True} if self.seed else {}
        settings = {"steps": 3, "lr": 0.01, "lock_to_trigger": False, **further}
        if self.adapter == "locked":  # so that these come up too
            settings |= {"precision": "8", "preview_prompts": PROMPT, "preview_steps": 1}
            settings |= {"preview_every": 2}
        node = graph.train(graph.dataset("two"), "walk", model=loader[0], **settings)
        graph.run_again(node.id)
        for finished in server.base.glob("output/sba/walk_?????.safetensors"):
            finished.write_bytes(b"")  # or it would be used again. Its number stays taken
        latent, shown = self._latent(server, graph, self._sampled(graph, node[0]))
        server.last_report = shown[node.id]["text"][0]
        adapter = load_adapter(saved(server, shown[node.id]))
        return latent, torch.cat([p.detach().flatten() for p in adapter.lora_B])

    def inspect(self, server, graph, model, loader):
        links = {"model": model, "clip": graph.clip, "adapter": loader[1]}
        graph.run_again((node := graph.add("SBAInspect", **links, prompt=PROMPT)).id)
        return (torch.tensor(pixels(server.picture(server.run(graph)[node.id]))),)

    def export(self, server, graph, _, loader):
        links = {"model": loader[0], "clip": graph.clip, "adapter": loader[1]}
        small = {"size": 64, "pictures": 1, "steps": 2, "cfg": 1.0}
        node = graph.add("SBAExportLoRA", **links, name="walk", prompt=PROMPT, **small)
        graph.run_again(node.id)
        name = server.run(graph)[node.id]["sba_saved"][0]["name"]
        lora = load_file(server.base / "output" / "loras" / name)
        return (torch.cat([lora[key].flatten() for key in sorted(lora) if "down" in key]),)


# How each action changes the last job. The others are methods of `Walk`, and have no result.
_CHANGES = {
    "sample": lambda _: {},
    "change loader": lambda job: {"stock": not job.stock},
    "change LoRA": lambda job: {"lora": not job.lora},
    "change seed": lambda job: {"seed": 1 - job.seed},
    "change adapter": lambda job: {"adapter": ADAPTERS[job.adapter == ADAPTERS[0]]},
    **{
        kind: lambda _, kind=kind: {"kind": kind}
        for kind in ("second_ksampler", "train", "inspect", "export")
    },
}
_OTHERS = ("unload", "free_memory", "other_program", "cancel", "cancel_training")
ACTIONS = (*_CHANGES, *_OTHERS)


def actions(seed, length):
    """Every kind of action once, in random order, and so again. Unloading comes three times."""
    rng, drawn = Random(seed), []
    while len(drawn) < length:
        drawn += rng.sample(deck := [*ACTIONS, "unload", "unload"], len(deck))
    return drawn[:length]


def _forget_encodings(server):
    shutil.rmtree(server.base / "user" / "__sba_cache", ignore_errors=True)


class Fresh(dict):
    """Each job's result as a server's first, with nothing loaded, cached or encoded before it."""

    def __init__(self, server):
        self.server = server

    def __missing__(self, job):
        self.server.free(everything=True)
        _forget_encodings(self.server)
        self[job] = job.run(self.server)
        return self[job]


class Walk:
    def __init__(self, server, fresh):
        """`fresh` may be of the same server, as all its results are taken before the walk."""
        self._server, self._fresh = server, fresh
        self._crowded = self._was_crowded = False  # now, and at any time since the last unload
        self._stopped = set()

    def take(self, actions, job=None):
        job, steps = job or Job(), []
        for action in actions:
            if action in _CHANGES:
                job = replace(job, **{"kind": "sample", **_CHANGES[action](job)})
            steps.append((action, job, self._fresh[job] if action in _CHANGES else None))
        self._server.free(everything=True)
        self._start = self._server.probe("CardCensus")
        try:
            for done, (action, job, expected) in enumerate(steps):
                print(done, action, job)  # shown if it fails
                if expected is None:
                    getattr(self, action)(job)
                else:
                    self._check(job, expected)
        finally:
            self._server.probe("OtherProgram", leave=0)
            for state in self._server.base.glob("output/sba/*/*.sba-run"):
                state.unlink()
        self.free_memory(job)

    def _check(self, job, expected):
        if job.kind == "train":
            _forget_encodings(self._server)
        # A real card's sums vary, and on a full card ComfyUI rounds a LoRA's weights otherwise.
        exact = self._server.is_simulated and not (job.lora and self._was_crowded)
        for ours, theirs in zip(job.run(self._server), expected, strict=True):
            assert distance(ours, theirs) <= (0 if exact else ROUNDING)
        if job.kind == "train":
            assert ("Resuming from step" in self._server.last_report) == (job in self._stopped)
            self._stopped.discard(job)

    def unload(self, _, everything=False):
        self._server.free(everything)
        census = self._server.probe("CardCensus")
        assert census["settings"] == self._start["settings"]
        assert census["adapters"] == 0
        if everything or "--highvram" not in self._server.process.args:  # which keeps the UNet
            assert census["bytes"] - self._start["bytes"] <= _LEFT_BY_COMFYUI
        self._was_crowded = self._crowded

    def free_memory(self, job):
        self.unload(job, everything=True)

    def other_program(self, _):
        self._crowded, self._was_crowded = not self._crowded, True
        self._server.probe("OtherProgram", leave=LEFT_BY_OTHERS * self._crowded)

    def cancel(self, job):
        """In the middle of the UNet, in a sampler or in an export."""
        self._server.probe("CancelInForward")
        with pytest.raises(WorkflowError, match="cancelled"):
            replace(job, kind="export" if job.seed else "sample").run(self._server)

    def cancel_training(self, job):
        """In backward, unless this run is already waiting to continue."""
        if (job := replace(job, kind="train", seed=0)) not in self._stopped:
            arm(self._server, "interrupt", 1)
            with pytest.raises(WorkflowError, match="SBATrain: cancelled"):
                job.run(self._server)
            self._stopped.add(job)
