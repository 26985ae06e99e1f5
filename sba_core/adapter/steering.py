"""An adapter's strength, block by block and over the course of sampling."""

import math
import re

import torch

from ..errors import SBAError
from ..settings import SteerSettings
from .stacked import UNetAdapter

_BLOCK = re.compile(r"(down|up)_blocks\.(\d+)\.(?:attentions|resnets)\.(\d+)")


def block_of(layer: str) -> str:
    """Name a layer's block by level and place in it, such as `down.2.1`, `middle` or `up.0.1`."""
    found = _BLOCK.match(layer)
    return ".".join(found.groups()) if found else "middle"


def blocks_of(adapter: UNetAdapter) -> list[str]:
    """List the adapted blocks in the order in which they run."""
    return sorted({block_of(layer.name) for layer in adapter.layers})


def _named_strengths(text: str, blocks: list[str]) -> dict[str, float]:
    named = {}
    for entry in filter(str.strip, re.split(r"[,;\n]", text)):
        name, _, number = (part.strip() for part in entry.lower().partition("="))
        try:
            named[name] = float(number)
        except ValueError:
            named[name] = math.nan
        if name not in blocks or not abs(named[name]) <= 10:
            raise SBAError(
                f"blocks cannot take {entry.strip()[:50]!r}. Write entries like {blocks[-1]}=0.5, "
                f"from -10 to 10. This adapter's blocks are {', '.join(blocks)}."
            )
    return named


@torch.no_grad()
def by_block(adapter: UNetAdapter, steering: SteerSettings) -> UNetAdapter:
    """Return a copy with the blocks' strengths in its `lora_B`, or itself if they are all 1."""
    strengths = {block: getattr(steering, block.split(".")[0]) for block in blocks_of(adapter)}
    strengths |= _named_strengths(steering.blocks, list(strengths))
    if set(strengths.values()) == {1}:
        return adapter
    tensors = adapter.layer_tensors()
    for layer, named in tensors.items():
        named["lora_B"] = named["lora_B"] * strengths[block_of(layer)]
    return UNetAdapter(tensors, adapter.metadata)


def over_time(steering: SteerSettings, progress: float) -> float:
    """Return the strength's factor. `progress` runs from 0 at pure noise to 1 at none."""
    start, end, progress = steering.start, steering.end, min(max(progress, 0), 1)
    if not start <= progress <= end:
        return 0.0
    share = (progress - start) / (end - start)
    return {"none": 1.0, "rise": share, "fall": 1 - share}[steering.ramp]
