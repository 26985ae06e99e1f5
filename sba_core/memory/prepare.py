"""Preparing a frozen UNet for training under one memory plan."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..model.backbone import Backbone
from ..model.numerics import safe_kernels
from .cap import MemoryCap, memory_cap
from .layers.patching import speed_up
from .layers.regions import few_kernels
from .planner import Plan
from .recompute import recompute
from .weights import load_frozen_weights


@contextmanager
def prepare_unet(backbone: Backbone, plan: Plan) -> Iterator[MemoryCap]:
    """Put the UNet on its device as the plan says, cap the device's memory, and undo it all."""
    unet, device = backbone.unet, backbone.device
    with ExitStack() as undo:
        cap = undo.enter_context(memory_cap(plan.room - plan.resident, device))
        undo.enter_context(safe_kernels())
        if plan.compiled:
            undo.enter_context(few_kernels())
        undo.enter_context(backbone.denoising(whole=not plan.eight_bit))
        load_frozen_weights(
            undo, unet, device, backbone.dtype, eight_bit=plan.eight_bit, integers=plan.integers
        )
        speed_up(undo, unet.module, compiled=plan.compiled)
        recompute(undo, unet, plan.recompute)
        yield cap
