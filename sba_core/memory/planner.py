"""Choosing the base model's precision, and how much to recompute, for the memory there is."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from ..adapter.stacked import UNetAdapter
from ..errors import SBAError
from ..model.backbone import Backbone
from ..model.numerics import keeps_attention_scores
from ..settings import TrainSettings
from .footprint import Block, Footprint, Shape
from .layers.int8 import has_fast_integers
from .layers.regions import can_compile
from .recompute import Recompute
from .weights import quantisable

_FILL = 0.95  # of the room, while there is still something left to recompute
_RETREAT = 0.9  # of a plan that did not fit


@dataclass(frozen=True, kw_only=True)
class Plan:
    largest: Shape  # the batch that needs the most memory
    eight_bit: bool
    compiled: bool
    integers: bool  # whether 8-bit matmuls run on integers
    graphs: bool
    recompute: Recompute
    peak: int  # predicted bytes on the device, with the UNet's weights
    room: int  # bytes that it may reach
    resident: int  # bytes of `peak` that are on the device already

    def describe(self, settings: TrainSettings) -> str:
        again = self.recompute
        parts = ["the norms"] if again.norms else []
        for kind, count in (
            ("feed-forward", len(again.feed_forwards)),
            ("block", len(again.blocks)),
        ):
            if count:
                parts.append(f"{count} {kind}s" if count > 1 else f"1 {kind}")
        sentences = [
            f"Memory: about {_gb(self.peak)} of {_gb(self.room)}, with the base model "
            f"{'in 8 bits' if self.eight_bit else 'as loaded'}.",
            f"Recomputing {', '.join(parts) or 'nothing'}.",
        ]
        if self.compiled:
            sentences.append("Compiled, with integer matmuls." if self.integers else "Compiled.")
        elif settings.compile == "on":
            sentences.append("Not compiled: that needs Triton, or on a CPU a C++ compiler.")
        if settings.cuda_graphs:
            sentences.append(
                "With CUDA graphs." if self.graphs else "No CUDA graphs: no such card."
            )
        return " ".join(sentences)


def _gb(size: int) -> str:
    return f"{size / 1e9:.3g} GB"


def _degrees(blocks: Sequence[Block]) -> Iterator[Recompute]:
    """From nothing to everything, by the arithmetic that it costs to free one byte.

    Norms cost next to none. A linear layer costs its width, a whole transformer block its
    attention on top, and a 3x3 convolution nine times its width.
    """
    yield Recompute()
    yield (what := Recompute(norms=True))
    by_cost = sorted(blocks, key=lambda block: (not block.is_transformer, block.width))
    for block in by_cost:
        if block.is_transformer:
            yield (what := replace(what, feed_forwards=what.feed_forwards | {block.index}))
    for block in by_cost:
        one = {block.index}
        yield (what := Recompute(True, what.feed_forwards - one, what.blocks | one))


def _outermost(shapes: Iterable[Shape]) -> list[Shape]:
    """Those that no other exceeds in samples, pixels and tokens all at once."""
    kept: list[Shape] = []
    for shape in sorted(
        shapes, key=lambda s: (s.height * s.width, s.samples, s.text), reverse=True
    ):
        if not any(other.samples >= shape.samples and other.text >= shape.text for other in kept):
            kept.append(shape)
    return kept


class _Options:
    """The plans that the settings allow for the largest of these batches."""

    def __init__(
        self,
        backbone: Backbone,
        adapter: UNetAdapter,
        shapes: Iterable[Shape],
        settings: TrainSettings,
        free: int,
    ) -> None:
        keeps_scores = keeps_attention_scores(backbone.device, backbone.dtype)
        self._backbone, self._settings, self._free = backbone, settings, max(free, 0)
        self._graphs = settings.cuda_graphs and backbone.device.type == "cuda"
        held = replace(settings, cuda_graphs=self._graphs)
        footprints = (
            Footprint(
                backbone.unet,
                adapter,
                s,
                dtype=backbone.dtype,
                settings=held,
                keeps_scores=keeps_scores,
            )
            for s in _outermost(shapes)
        )
        self._footprint = max(footprints, key=lambda footprint: footprint.peak(Recompute()))
        self.largest = self._footprint.shape

    def _ladder(self, eight_bit: bool) -> list[Plan]:
        """The plans that the settings allow at one precision, fastest first."""
        settings, device = self._settings, self._backbone.device
        by_default = eight_bit and device.type == "cpu"
        wanted = by_default if settings.compile == "auto" else settings.compile == "on"
        compiled = wanted and can_compile(device)
        integers = eight_bit and compiled and has_fast_integers(device)
        weights, resident = self._weights(eight_bit, integers)
        room = min(self._free + resident, round(settings.memory_limit * 1e9) or 2**63)

        degrees = list(_degrees(self._footprint.blocks))
        # A Mac swaps instead of running out of memory, so a trial would not show a wrong guess.
        auto = degrees[-1:] if device.type == "mps" else degrees
        allowed = {"auto": auto, "off": degrees[:1], "on": degrees[-1:]}[settings.checkpointing]
        return [
            Plan(
                largest=self.largest,
                eight_bit=eight_bit,
                compiled=compiled,
                integers=integers,
                graphs=self._graphs,
                recompute=what,
                peak=weights + self._footprint.peak(what),
                room=room,
                resident=resident,
            )
            for what in allowed
        ]

    def _weights(self, eight_bit: bool, integers: bool) -> tuple[int, int]:
        """The UNet's bytes on the device, and how many of them need no new memory."""
        unet, device = self._backbone.unet, self._backbone.device
        small = quantisable(unet, integers) if eight_bit else set()
        # A convolution has two 8-bit copies.
        new = sum(m.get_parameter("weight").numel() * (1 + isinstance(m, nn.Conv2d)) for m in small)
        rest = [p for m in unet.module.modules() if m not in small for p in m.parameters(False)]
        resident = sum(p.nbytes for p in rest if p.device.type == device.type)
        return new + sum(p.nbytes for p in rest), resident

    def best(self, failed: Plan | None = None) -> Plan:
        """Return the fastest plan that fits, and is smaller than one that has `failed`."""
        precisions = {"auto": (False, True), "16": (False,), "8": (True,)}
        for eight_bit in precisions[self._settings.precision]:
            if failed and failed.eight_bit and not eight_bit:
                continue
            *roomy, smallest = self._ladder(eight_bit)
            below, tried = smallest.room * _FILL, False
            if failed and failed.eight_bit == eight_bit:
                below = min(below, failed.peak * _RETREAT)
                tried = failed.recompute == smallest.recompute
            if plan := next((plan for plan in roomy if plan.peak <= below), None):
                return plan
            if not tried and smallest.peak <= smallest.room:
                return smallest
        raise self._too_large(smallest, tried)

    def _stored_in_fp32(self) -> bool:
        return next(self._backbone.unet.module.parameters()).dtype == torch.float32

    def _too_large(self, plan: Plan, tried: bool) -> SBAError:
        settings, (samples, height, width, _) = self._settings, self.largest
        limited = plan.room == round(settings.memory_limit * 1e9)
        remedies = {
            "set checkpointing to auto": settings.checkpointing == "off",
            "set precision to auto": settings.precision == "16",
            "turn cuda_graphs off": plan.graphs,
            "lower batch_size, and raise accumulation instead": samples > 1,
            "lower the dataset's resolution": True,
            "load the model in bf16 or fp16": self._stored_in_fp32(),
            "raise memory_limit" if limited else "close other programs": True,
        }
        return SBAError(
            f"A batch of {samples} at {8 * width} x {8 * height} px does not fit: it needs "
            f"{'more than' if tried else 'about'} {_gb(plan.room if tried else plan.peak)}, and "
            f"{_gb(plan.room)} is {'allowed' if limited else 'free'}. You can: "
            f"{'; '.join(remedy for remedy, helps in remedies.items() if helps)}."
        )


def choose_plan(
    backbone: Backbone,
    adapter: UNetAdapter,
    shapes: Iterable[Shape],
    settings: TrainSettings,
    *,
    free: int,
    failed: Plan | None = None,
) -> Plan:
    """Return the fastest plan for `free` bytes, or raise an error that says what to lower."""
    return _Options(backbone, adapter, shapes, settings, free).best(failed)


def check_fits(
    backbone: Backbone, adapter: UNetAdapter, shapes: Iterable[Shape], settings: TrainSettings
) -> None:
    """Refuse batches that cannot fit under any plan. The encoders can still be used afterwards."""
    _Options(backbone, adapter, shapes, settings, backbone.free_memory(keep_encoders=True)).best()
