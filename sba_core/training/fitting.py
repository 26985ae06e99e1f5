"""Getting a model onto its device to train: plan, try the largest batch, fall back."""

import gc
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..adapter.attachment import Attachment
from ..adapter.stacked import UNetAdapter
from ..errors import is_out_of_memory
from ..frozen.layers import speed_up
from ..frozen.regions import few_kernels
from ..frozen.weights import lend
from ..progress import Listener, Progress, ignore
from ..settings import TrainSettings
from .backbone import Backbone
from .footprint import Shape
from .graphs import Graphed
from .memory_cap import MemoryCap, at_most
from .numerics import keeps_attention_scores, safe_kernels
from .order import Draw, possible_calls
from .planner import Plan, Planner
from .recompute import recompute
from .samples import Encoded
from .step import Backward, Batch, Step, backward, noised
from .validation import Validator

logger = logging.getLogger("sba")

FITTING = "Fitting into memory"


@contextmanager
def fitted(
    backbone: Backbone,
    adapter: UNetAdapter,
    data: Encoded,
    settings: TrainSettings,
    listener: Listener = ignore,
    processes: int = 1,
    validator: Validator | None = None,
) -> Iterator[tuple[Plan, Backward]]:
    """Within the `with`, the adapter is attached, and the largest batch is known to fit."""
    listener(Progress(FITTING, 0, 1))
    examples, split = possible_calls(data, settings.batch_size, processes)
    if split:  # which holds gradients between calls, as accumulation does
        settings = replace(settings, accumulation=max(settings.accumulation, 2))
    free = backbone.make_room()
    keeps_scores = keeps_attention_scores(backbone.device, backbone.dtype)
    planner = Planner(backbone, adapter, examples, settings, free, keeps_scores)
    examples = {planner.largest: examples[planner.largest], **examples}
    for plan in planner.plans():
        with ExitStack() as undo:
            try:
                cap = undo.enter_context(at_most(plan.room - plan.resident, backbone.device))
                _arrange(undo, backbone, adapter, plan)
                tried = _try(undo, backbone, adapter, examples, settings, plan, validator)
                cap.check()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                logger.warning("This ran out of memory. %s", plan.describe(settings))
            else:
                listener(Progress(FITTING, 1, 1))
                yield plan, partial(_within, cap, tried)
                return
        gc.collect()  # the failed step's activations


def _within(cap: MemoryCap, run: Backward, *inputs: Tensor) -> Tensor:
    cap.trim()
    return run(*inputs)


def _arrange(undo: ExitStack, backbone: Backbone, adapter: UNetAdapter, plan: Plan) -> None:
    device = backbone.device
    undo.enter_context(safe_kernels())
    if plan.compiled:
        undo.enter_context(few_kernels())
    undo.enter_context(backbone.denoising(whole=not plan.eight_bit))
    unet = backbone.unet
    lend(undo, unet, device, backbone.dtype, plan.eight_bit, plan.integers)
    speed_up(undo, unet.module, plan.compiled)
    recompute(undo, unet, plan.recompute)
    undo.callback(adapter.cpu)
    undo.callback(adapter.zero_grad)
    undo.enter_context(Attachment(adapter.to(device), unet))


def _try(
    undo: ExitStack,
    backbone: Backbone,
    adapter: UNetAdapter,
    examples: Mapping[Shape, Draw],
    settings: TrainSettings,
    plan: Plan,
    validator: Validator | None,
) -> Backward:
    """Take a step on the first example that changes nothing, not even a random stream.

    All else that the run will hold on the device is there meanwhile.
    """

    def batch(shape: Shape) -> Batch:
        t = torch.full((shape.samples,), len(backbone.schedule) // 2)
        return noised(backbone, [examples[shape].read()] * shape.samples, t, torch.Generator())

    _held_for_the_average = [p.detach().clone() for p in adapter.parameters() if settings.ema]
    run: Backward = partial(backward, backbone)
    if plan.graphs:
        inputs = [(torch.ones((), device=backbone.device), *batch(s)) for s in examples]
        run = undo.enter_context(closing(Graphed(run, inputs)))
    step = Step(backbone, adapter, replace(settings, lr=0.0, lr_gate=0.0), run)
    step.reserve_state()
    step([batch(next(iter(examples)))] * min(settings.accumulation, 2))
    if plan.graphs and validator:  # it cannot use the memory that the graphs keep
        validator.try_largest()
    return run
