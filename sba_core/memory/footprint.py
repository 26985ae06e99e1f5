"""A training step's peak memory, worked out from shapes alone.

Backward visits the blocks last to first. At each it holds what the earlier ones kept, all of this
one's activations, and a few gradients of their size.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ..adapter.stacked import UNetAdapter
from ..adapter.unet import UNetView
from ..settings import TrainSettings
from .recompute import Recompute

_PLACE = re.compile(r"(down|mid|up)_blocks?\.(?:(\d+)\.)?(attentions|resnets)\.(\d+)\.")
_PARTS = ("down", "mid", "up")
_GRAPH_POOL = 1.15  # times what is in use in it: its gaps cannot be given back


class Shape(NamedTuple):
    """The shape of a batch."""

    samples: int
    height: int  # of the latent
    width: int
    text: int  # tokens


@dataclass(frozen=True)
class Block:
    """What one block of the UNet holds for backward, in bytes."""

    index: int  # in `unet.blocks`
    width: int
    is_transformer: bool
    input: int  # kept even when the block is recomputed
    norms: int
    feed_forward: int
    rest: int
    working: int  # the gradients in flight during its backward
    skip: int = 0  # a gradient that waits for the UNet's down path once backward has passed

    @property
    def whole(self) -> int:
        return self.input + self.norms + self.feed_forward + self.rest

    def kept(self, recompute: Recompute) -> int:
        if self.index in recompute.blocks:
            return self.input
        dropped = self.feed_forward if self.index in recompute.feed_forwards else 0
        return self.whole - dropped - (self.norms if recompute.norms else 0)


class _Place(NamedTuple):
    """A block's place in the UNet, which sorts in the order that the blocks run."""

    part: int
    stage: int
    position: int
    is_transformer: bool

    @classmethod
    def of(cls, layer_name: str) -> "_Place":
        if not (found := _PLACE.match(layer_name)):  # an embedding, which precedes every block
            return cls(part=0, stage=0, position=0, is_transformer=False)
        part, stage, kind, position = found.groups()
        return cls(_PARTS.index(part), int(stage or 0), int(position), kind == "attentions")


def _blocks(
    unet: UNetView, adapter: UNetAdapter, shape: Shape, size: int, keeps_scores: bool
) -> Iterator[Block]:
    """Yield the blocks in running order, from the first adapted: no gradient goes before it."""
    names = {linear: name for name, linear in unet.linears.items()}
    linears = [[m for m in block.modules() if m in names] for block in unet.blocks]
    places = [_Place.of(names[inside[0]]) for inside in linears]
    deepest = max(place.stage for place in places)
    adapted = {layer.name for layer in adapter.layers}
    first = min(map(_Place.of, adapted))

    previous = None
    for place, index in sorted((p, i) for i, p in enumerate(places) if p >= first):
        halvings = (place.stage, deepest, deepest - place.stage)[place.part]
        pixels = -(-shape.height >> halvings) * -(-shape.width >> halvings)
        channel = shape.samples * pixels * size
        block: Any = unet.blocks[index]
        if not place.is_transformer:
            norms = [m for m in block.modules() if isinstance(m, nn.GroupNorm)]
            x, h = (norm.num_channels * channel for norm in norms)
            yield Block(
                index,
                norms[0].num_channels,
                is_transformer=False,
                input=x,
                norms=x + h,
                feed_forward=0,
                rest=h,
                working=x + 2 * h,
                skip=x if _PARTS[place.part] == "up" else 0,
            )
            continue
        width, inner = block.ff.net[2].out_features, block.ff.net[2].in_features * channel
        x, text = width * channel, width * shape.samples * shape.text * size
        copies = 3 if names[block.ff.net[2]] in adapted else 2  # an adapted layer keeps its input
        hidden = 2 * adapter.rank * channel * sum(names[m] in adapted for m in linears[index])
        # A stack of blocks also keeps the inputs of its own norm and its two projections.
        around = 3 * x if place != previous else 0
        previous = place
        # The rest is two residuals, q, k and v, the second q, both attentions' results, and
        # the text's k and v.
        rest = 8 * x + 2 * text + hidden
        working = 5 * inner + x
        if keeps_scores:  # unfused attention works in fp32, and backward holds two more sets
            per_key = 4 * shape.samples * block.attn1.heads * pixels
            widened = 4 * x * (4 - size) // size  # q, k, v and the second q
            rest += per_key * (pixels + shape.text) + widened
            working = max(working, 2 * per_key * pixels)
        yield Block(
            index,
            width,
            is_transformer=True,
            input=x + around,
            norms=copies * x,
            feed_forward=copies * inner,
            rest=rest,
            working=working,
        )


class Footprint:
    """Everything that a step puts on the device, other than the UNet's weights."""

    def __init__(
        self,
        unet: UNetView,
        adapter: UNetAdapter,
        shape: Shape,
        dtype: torch.dtype,
        settings: TrainSettings,
        keeps_scores: bool = False,
    ) -> None:
        size = dtype.itemsize
        self.shape = shape
        self.blocks = list(_blocks(unet, adapter, shape, size, keeps_scores=keeps_scores))

        stacks = [p.nbytes for p in adapter.parameters()]
        weights = sum(stacks)
        state = 2 * weights if settings.optimizer == "adamw" else weights // 12
        self._always = weights + state + (weights if settings.ema else 0)
        # Each call folds the mixing into one lora_A for each sample, and casts lora_B.
        down = [shape.samples * p.numel() for p in adapter.lora_A]
        self._call = size * (sum(down) + sum(p.numel() for p in adapter.lora_B))
        if settings.accumulation > 1 or settings.cuda_graphs:
            self._always += weights  # the gradients so far
        # Backward ends by unfolding in fp32, and then comes the update.
        self._ending = weights + max(self._call + 8 * max(down), 2 * max(stacks))
        self._beside_graphs = 0  # the update or a validation, which cannot use the graphs' pool
        if settings.cuda_graphs:
            forward = max(block.input + block.working for block in self.blocks)
            forward += self._call + sum(block.skip for block in self.blocks)
            self._beside_graphs = max(forward, 2 * max(stacks))

    def peak(self, recompute: Recompute) -> int:
        held = sum(block.skip for block in self.blocks)
        peak = self._ending
        for done, block in enumerate(self.blocks):
            held -= block.skip
            gradients = self._call * (len(self.blocks) - done) // len(self.blocks)
            peak = max(peak, self._call + gradients + held + block.whole + block.working)
            held += block.kept(recompute)
        if self._beside_graphs:
            peak = round(_GRAPH_POOL * peak) + self._beside_graphs
        return self._always + peak
