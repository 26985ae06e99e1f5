"""Training, sampling and unloading in a ComfyUI with its default flags, behind Load Checkpoint."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image

from harness.checkpoints import write_miniature
from harness.environment import ROOT
from harness.graph import Graph
from harness.server import Server, running_server

from .report import Row, attempt, require

_PROMPT = "a red circle"


class _Session:
    """Each method is a check, and needs the one before it to have passed."""

    def __init__(self, server: Server, checkpoint: str, side: int, must_learn: bool) -> None:
        self._server, self._checkpoint = server, checkpoint
        self._side, self._must_learn = side, must_learn
        self._adapter, self._picture = "", torch.empty(0)

    def load(self) -> str:
        """Without the pack's nodes, to know what ComfyUI itself gives and leaves behind."""
        self._base_picture = self._sampled(adapted=False)
        require(self._base_picture.isfinite().all(), "The picture is not made of numbers.")
        self._server.free()
        self._at_start = self._server.probe("CardCensus")
        mode = "on" if "DynamicVRAM support detected" in self._server.log() else "off"
        return f"ComfyUI samples with it, with dynamic VRAM {mode}."

    def train(self) -> str:
        (folder := self._server.base / "input" / "pictures").mkdir()
        for path in sorted((ROOT / "demo" / "dataset").glob("*.png"))[:4]:
            with Image.open(path) as image:
                image.resize((self._side, self._side)).save(folder / path.name)
        graph = Graph(self._checkpoint, stock=True)
        steps = 40 if self._must_learn else 8
        node = graph.train(graph.dataset(folder.name), "check", steps=steps, lr=1e-3)
        shown = self._server.run(graph)[node.id]
        self._adapter, text = shown["sba_saved"][0]["name"], shown["text"][0]
        ((before, after),) = re.findall(r"([\d.]+) before, ([\d.]+) after", text)
        details = (
            f"{steps} steps at {self._side} px took the loss from {before} to {after}. "
            f"{re.findall('Memory: .*', text)[0]}"
        )
        require(float(after) < float(before) or not self._must_learn, details)
        return details

    def _sampled(self, adapted: bool) -> torch.Tensor:
        graph = Graph(self._checkpoint, stock=True)
        model = graph.load_adapter(self._adapter, 2.0)[0] if adapted else graph.model
        latent = graph.sample(model, _PROMPT, self._side, steps=4, denoise=0.5)
        graph.run_again(latent[0])
        graph.picture(latent)
        return self._server.latents(graph, latent)[0]

    def _require_the_same(self, which: str) -> None:
        error = (self._sampled(adapted=True) - self._picture).norm()
        require(error < 0.25 * self._effect, f"The {which} differs from the first.")

    def sample(self) -> str:
        self._picture = self._sampled(adapted=True)
        self._effect = (self._picture - self._base_picture).norm()
        require(self._effect.isfinite(), "The picture is not made of numbers.")
        require(self._effect > 0, "The adapter changed nothing.")
        self._require_the_same("second picture")
        return "The adapter changes the picture, and gives the same one twice."

    def unload(self) -> str:
        self._server.free()
        census = self._server.probe("CardCensus")
        require(census == self._at_start, f"Before: {self._at_start}. After: {census}.")
        self._require_the_same("picture after Unload Models")
        return "Nothing is left on the card, and the next picture is the same."


def _checks(label: str, session: _Session) -> Iterator[Row]:
    for name in ("load", "train", "sample", "unload"):
        yield (row := attempt(f"{label}: {name}", getattr(session, name)))
        if row.result != "passed":
            return


def with_miniature(scratch: Path) -> Iterator[Row]:
    with running_server(scratch, probes=True) as server:
        write_miniature(file := scratch / "models/checkpoints/miniature.safetensors", offline=True)
        yield from _checks("The miniature", _Session(server, file.name, 64, must_learn=False))


def with_checkpoint(scratch: Path, file: Path, side: int) -> Iterator[Row]:
    """The file is read where it is."""
    paths = {"check": {"checkpoints": str(file.parent)}}
    (config := scratch / "paths.yaml").write_text(json.dumps(paths), "utf-8")  # JSON is YAML
    with running_server(scratch, "--extra-model-paths-config", str(config), probes=True) as server:
        yield from _checks("Your checkpoint", _Session(server, file.name, side, must_learn=True))
