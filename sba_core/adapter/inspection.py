"""What an adapter says about itself, and what its gates do for a prompt."""

import json
from bisect import bisect
from contextlib import suppress

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ..drawing import ACCENT, BACKGROUND, LINE, write
from ..model.backbone import Backbone, Text
from ..model.prompts import CHUNK
from ..settings import MAX_TRIGGER
from ..triggers import names_a_trigger
from . import equation, lock
from .stacked import UNetAdapter
from .steering import block_of, blocks_of

_UNSHOWN = (
    "modelspec.thumbnail",
    "sba_recipe",
    "sba_base_model_signs",
    "sba_trained_over",
    lock.KEY,
)
_LONGEST, _MOST_ENTRIES = 200, 100
_COLUMNS, _LEFT, _WIDTH, _ROW, _GAP = 50, 70, 500, 34, 8
_COLOURS = ("#5aa9ff", "#ffb14e", "#66d19e", "#f27d9d", "#b99bff", "#e6e36a", "#6fdbe6", "#bbb")


def _lines(entries: dict[str, object]) -> list[str]:
    shown = list(entries.items())[:_MOST_ENTRIES]
    # As JSON strings, so that a file cannot put control codes on a terminal.
    return [json.dumps(f"{k}: {v}"[:_LONGEST], ensure_ascii=False)[1:-1] for k, v in shown]


def describe(adapter: UNetAdapter) -> str:
    count = sum(p.numel() for p in adapter.parameters())
    lines = [
        f"Rank {adapter.rank}, {adapter.bases} bases, {len(adapter.layers)} layers, "
        f"{count:,} parameters",
        f"Blocks: {', '.join(blocks_of(adapter))}",
        "Locked to its trigger" if adapter.lock else "Not locked: it acts on every prompt",
        *_lines({k: text for k, text in sorted(adapter.metadata.items()) if k not in _UNSHOWN}),
    ]
    with suppress(KeyError, ValueError, AttributeError, RecursionError):
        lines.append("Recipe: " + ", ".join(_lines(json.loads(adapter.metadata["sba_recipe"]))))
    return "\n".join(lines)


def _about_prompt(adapter: UNetAdapter, backbone: Backbone, prompt: str, text: Text) -> list[str]:
    said, triggers = [], adapter.metadata.get("sba_trigger", "")[:MAX_TRIGGER]
    if adapter.lock:
        state = "open" if adapter.acts_on(prompt) else "shut, so the adapter does nothing"
        said.append(f"The lock is {state}.")
    if triggers and not names_a_trigger(prompt, triggers):
        said.append("The prompt lacks the trigger.")
    elif triggers and len(text.context) > CHUNK:
        words = prompt.split()
        # The most words that fit in the first chunk.
        early = (
            bisect(
                range(len(words) + 1),
                CHUNK - 2,
                key=lambda n: len(backbone.tokens(" ".join(words[:n]))),
            )
            - 1
        )
        if not names_a_trigger(" ".join(words[:early]), triggers):
            said.append("The trigger lies past the 75 tokens that the gates see. Move it forward.")
    return said + backbone.lineage.differences(adapter.metadata)


def shares(adapter: UNetAdapter, backbone: Backbone, pooled: Tensor) -> dict[str, Tensor]:
    """Return each block's mean weight of each basis, [timesteps, bases], noisiest first."""
    timesteps = torch.linspace(len(backbone.schedule) - 1, 0, _COLUMNS).round()
    t_emb = backbone.embed_time(timesteps).float()
    z = torch.cat([t_emb, pooled.to(t_emb).expand(_COLUMNS, -1)], 1) - adapter.gate_centre.cpu()
    alpha = equation.gate(z, adapter.gate_weight, adapter.gate_bias)
    blocks = [block_of(layer.name) for layer in adapter.layers]
    return {b: alpha[[own == b for own in blocks]].mean(0) for b in blocks_of(adapter)}


def _draw(by_block: dict[str, Tensor], heading: list[str]) -> Image.Image:
    top = LINE * (len(heading) + 1) + 2 * _GAP
    size = _LEFT + _WIDTH + _GAP, top + len(by_block) * (_ROW + _GAP) + LINE + _GAP
    pen = ImageDraw.Draw(image := Image.new("RGB", size, BACKGROUND))
    for row, line in enumerate(heading):
        write(image, (_GAP, _GAP + row * LINE), line, ACCENT, width=size[0])
    write(image, (_GAP, top - LINE - _GAP // 2), "Each colour is a basis, as tall as its share.")
    step = _WIDTH / _COLUMNS
    for row, (block, weights) in enumerate(by_block.items()):
        y = top + row * (_ROW + _GAP)
        write(image, (_GAP, y + _ROW / 2), block, anchor="lm")
        for column, ends in enumerate(weights.cumsum(1).tolist()):
            for basis, end in reversed(list(enumerate(ends))):
                box = _LEFT + column * step, y, _LEFT + (column + 1) * step, y + end * _ROW
                pen.rectangle(box, _COLOURS[basis % len(_COLOURS)])
    write(image, (_LEFT, size[1] - LINE - _GAP), "Start: pure noise")
    write(image, (_LEFT + _WIDTH, size[1] - LINE - _GAP), "End: fine detail", anchor="ra")
    return image


@torch.no_grad()
def gates(adapter: UNetAdapter, backbone: Backbone, prompt: str) -> tuple[Image.Image, str]:
    """Draw the bases by block and timestep. Return that, and remarks on the prompt."""
    adapter.check_compatible(backbone.unet)
    said = _about_prompt(adapter, backbone, prompt, text := backbone.encode_prompt(prompt))
    heading = [prompt or "(an empty prompt)", *said]
    return _draw(shares(adapter, backbone, text.pooled), heading), "\n".join(said)
