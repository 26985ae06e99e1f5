"""The Trainer: one object that holds all of a run's state, from its first step to its last."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from random import Random
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..adapter.attachment import Attachment
from ..adapter.stacked import UNetAdapter
from ..errors import SBAError, is_out_of_memory
from ..memory.cuda_graphs import CudaGraphs
from ..memory.footprint import Shape
from ..memory.planner import Plan, choose_plan
from ..memory.prepare import prepare_unet
from ..model.backbone import Backbone
from ..model.hashing import fingerprint
from ..model.loss import Batch, backward, batch_of, draw_noise, noised
from ..model.numerics import nan_remedy, safe_kernels
from ..optim.factory import make_optimizer
from ..optim.schedule import ema_decay, lr_factor
from ..progress import Listener, ignore, log
from ..settings import TrainSettings
from .batches import batches, by_length, possible_calls
from .distributed import SINGLE_PROCESS, ProcessGroup
from .samples import Encoded
from .state_dict import (
    StateDict,
    check_like,
    flatten_optimizer_state,
    on_cpu,
    prefixed,
    unflatten_optimizer_state,
    unprefixed,
    validate_history,
)
from .validation import Validator

T = TypeVar("T")

_CENTRING_CAPTIONS = 256
_CPU = torch.device("cpu")


@torch.no_grad()
def _mean_gate_input(backbone: Backbone, data: Encoded, timesteps: range) -> Tensor:
    with safe_kernels():
        t_emb = backbone.embed_time(torch.tensor(timesteps, device=backbone.device))
    spread = data.items[:: math.ceil(len(data.items) / _CENTRING_CAPTIONS)]
    pooled = torch.stack([item.captions[0].read().pooled.clone() for item in spread])
    return torch.cat([t_emb.float().mean(0).cpu(), pooled.float().mean(0)])


class Trainer:
    """Trains `adapter` in place. Use it in a `with` block, which releases the UNet at its end.

    The UNet is prepared whenever it is needed, and under a smaller plan if memory runs out. The
    pictures, timesteps and noise of each attempt at a step follow from the seed and the attempt's
    number, so that number is all that is saved of the random streams.
    """

    def __init__(
        self,
        backbone: Backbone,
        adapter: UNetAdapter,
        data: Encoded,
        settings: TrainSettings,
        *,
        validator: Validator | None = None,
        group: ProcessGroup = SINGLE_PROCESS,
        listener: Listener = ignore,
    ) -> None:
        self.adapter, self.settings = adapter, settings
        self._backbone, self._data, self.validator = backbone, data, validator
        self._group, self._listener = group, listener
        self._timesteps = backbone.schedule.between(settings.min_timestep, settings.max_timestep)
        adapter.centre_gates(_mean_gate_input(backbone, data, self._timesteps))

        self.optimizer = make_optimizer(adapter.factors, adapter.gates, settings)
        self.scaler = self._new_scaler()
        self.ema: dict[str, Tensor] = {}
        if settings.ema:
            self.ema = {name: p.detach().clone() for name, p in adapter.named_parameters()}
        self.losses: list[float] = []
        self.validation: dict[int, float] = {}  # by step
        self.best_weights: StateDict = {}  # those of `best_step`
        self._attempts = 0
        self._updating = False  # stays set if an update is broken off, leaving it half made
        self.snapshot()

        self.plan: Plan | None = None
        self.base_model_id = ""  # known once the UNet has been prepared, with its LoRAs applied
        self._prepared: ExitStack | None = None
        self._graphs: CudaGraphs | None = None
        self._examples, self._splits = possible_calls(data, settings.batch_size, group.size)

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self.release_unet()

    @property
    def step(self) -> int:
        """How many steps are done."""
        return len(self.losses)

    @property
    def best_step(self) -> int:
        """The trained step with the lowest validation loss, or 0 if none has been validated."""
        return min(filter(None, self.validation), key=self.validation.__getitem__, default=0)

    def weights(self) -> StateDict:
        """Return a CPU copy of the weights that a file would get: their EMA, if there is one."""
        return on_cpu(self.adapter.state_dict() | self.ema)

    # Training

    def train_step(self) -> float:
        """Take one step and return its loss, which is all that is read from the device."""
        while True:
            loss, skipped = self._with_unet(self._attempt).tolist()
            self._attempts += 1
            if not skipped:
                self.losses.append(loss)
                self._update_ema()
            self._updating = False
            if not skipped:
                return float(loss)
            # In fp16 a gradient that overflows has lowered the scale, and the next batch is tried.
            if not (math.isfinite(loss) and self.scaler.get_scale() > 1):
                raise SBAError(
                    f"The loss or its gradient is no longer a number at step {self.step + 1}. "
                    + nan_remedy("Lower the learning rate", self._backbone.dtype)
                )

    def _attempt(self) -> Tensor:
        """Queue a step, and return its mean loss and whether it was skipped, on the device."""
        device = self._backbone.device
        own_batches, samples = self._next_batches()
        self.adapter.zero_grad(set_to_none=self._graphs is None)
        weight = self.scaler.scale(torch.full((), 1 / samples, device=device))
        loss = torch.zeros((), device=device)
        for batch in own_batches:
            loss.add_(self.forward_backward(batch, weight), alpha=1 / samples)
        gradients = self._gradients()
        self._group.all_reduce(loss, *gradients)

        self._updating = True
        self.scaler.unscale_(self.optimizer)
        sums = [gradient.sum() for gradient in gradients]
        skipped = torch.stack([loss, *sums]).sum().isfinite().logical_not().float()
        if not (device.type == "mps" and skipped):  # where AdamW can overlook found_inf
            self._optimizer_step(lr_factor(self.step, self.settings), found_inf=skipped)
        self.scaler.update()
        return torch.stack([loss, skipped])

    def forward_backward(self, batch: Batch, weight: Tensor) -> Tensor:
        """Add `weight` times the gradient of the batch's summed loss, and return that loss."""
        self._memory_cap.trim()
        if self._graphs:
            return self._graphs(weight, *batch)
        return backward(self._backbone, weight, *batch)

    def _next_batches(self) -> tuple[list[Batch], int]:
        """Return this process's share of the step's batches, and the number of samples in all."""
        backbone, settings = self._backbone, self.settings
        seed = Random(f"{settings.seed} {self._attempts}").getrandbits(63)
        generator = torch.Generator().manual_seed(seed)
        evenly = bool(settings.min_snr)  # which weights the timesteps the opposite way
        taken, own, dealt = islice(self._stream, settings.accumulation), [], 0
        for draws in (part for batch in taken for part in by_length(batch)):
            t, weights = backbone.schedule.draw(self._timesteps, len(draws), generator, evenly)
            noise = draw_noise(len(draws), draws[0].item.shape, generator, settings.noise_offset)
            share, dealt = self._group.share(dealt), dealt + len(draws)
            pairs = zip(draws[share], weights[share].tolist(), strict=True)
            if samples := [draw._replace(weight=draw.weight * w).read() for draw, w in pairs]:
                own.append(batch_of(backbone, samples, t[share], noise[share], settings.min_snr))
        return own, dealt

    def _gradients(self) -> list[Tensor]:
        """Return every parameter's gradient. A process that had no batch gets zeros."""
        gradients = []
        for p in self.adapter.parameters():
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad
            gradients.append(p.grad)
        return gradients

    def _optimizer_step(self, factor: float, found_inf: Tensor | None = None) -> None:
        """Update at `factor` times the rates. The device skips it if `found_inf` is not 0."""
        factors, gates = self.optimizer.param_groups
        factors["lr"], gates["lr"] = self.settings.lr * factor, self.settings.lr_gate * factor
        self.optimizer.found_inf = found_inf  # type: ignore[attr-defined]
        self.optimizer.step()

    def _dry_optimizer_step(self) -> None:
        """Make the optimizer allocate its state, without changing a weight."""
        for gradient in self._gradients():
            gradient.zero_()
        self._optimizer_step(0.0)

    def _new_scaler(self) -> torch.amp.GradScaler:
        backbone = self._backbone
        return torch.amp.GradScaler(backbone.device.type, enabled=backbone.dtype == torch.float16)

    @torch.no_grad()
    def _update_ema(self) -> None:
        for name, average in self.ema.items():
            average.lerp_(self.adapter.get_parameter(name), 1 - ema_decay(self.step, self.settings))

    # Validation

    def validate(self) -> float:
        """Record and return this step's validation loss, and keep its weights if it is the best."""
        loss = self._with_unet(self._validation_loss)
        if not math.isfinite(loss):
            remedy = nan_remedy("Lower the learning rate", self._backbone.dtype)
            raise SBAError(f"The validation loss is not a number at step {self.step}. {remedy}")
        if self.step and (not self.best_step or loss < self.validation[self.best_step]):
            self.best_weights = self.weights()
        self.validation[self.step] = loss
        return loss

    def _validation_loss(self) -> float:
        assert self.validator is not None
        self._swap_with_ema()
        try:
            return self.validator.loss(self._listener, self._group)
        finally:
            self._swap_with_ema()

    def _swap_with_ema(self) -> None:
        self._updating = True
        for name, average in self.ema.items():
            p = self.adapter.get_parameter(name)
            p.data, self.ema[name] = average, p.data  # which needs no memory
        self._updating = False

    # The UNet and the device's memory

    def prepare_unet(self) -> Plan:
        """Prepare the UNet now rather than at the next step, and return the plan that fits."""
        self._with_unet(lambda: None)
        assert self.plan is not None
        return self.plan

    def release_unet(self) -> None:
        """Undo the UNet's preparation, and move the trainer's own tensors off the device."""
        prepared, self._prepared, self._graphs = self._prepared, None, None
        if prepared:
            prepared.close()

    def _with_unet(self, work: Callable[[], T]) -> T:
        """Do `work` on the prepared UNet. When memory runs out, take a smaller plan and retry."""
        failed, was_training = None, self.plan is not None
        while True:
            try:
                if not self._prepared:
                    self._prepare(failed)
                    if failed and self.plan and was_training:
                        plan = self.plan.describe(self.settings)
                        log(self._listener, f"Memory ran out, so the plan is smaller. {plan}")
                return work()
            except RuntimeError as error:
                # The other processes have made the update, so this one cannot go back before it.
                stranded = self._updating and self._group.size > 1
                if stranded or not (self.plan and is_out_of_memory(error)):
                    raise
            failed = self.plan
            self.release_unet()
            gc.collect()  # the failed step's activations
            self.recover()

    def _prepare(self, failed: Plan | None) -> None:
        """Prepare under the plan so far. The first plan, and any smaller, gets a trial step."""
        backbone, settings = self._backbone, self.settings
        free = backbone.free_memory()
        is_new = failed is not None or self.plan is None
        if self.plan and not is_new:
            self.plan = replace(self.plan, room=min(self.plan.room, free + self.plan.resident))
        else:
            if self._splits:  # which holds gradients between calls, as accumulation does
                settings = replace(settings, accumulation=max(settings.accumulation, 2))
            self.plan = choose_plan(
                backbone, self.adapter, self._examples, settings, free=free, failed=failed
            )

        self._prepared = undo = ExitStack()
        self._memory_cap = undo.enter_context(prepare_unet(backbone, self.plan))
        undo.callback(self._move_to, _CPU)
        self._move_to(backbone.device)
        undo.enter_context(Attachment(self.adapter, backbone.unet))
        shapes = dict.fromkeys([self.plan.largest, *self._examples])
        if self.plan.graphs:
            one = partial(torch.ones, (), device=backbone.device)
            inputs = [(one(), *self._example_batch(shape)) for shape in shapes]
            graphs = CudaGraphs(partial(backward, backbone), inputs)
            self._graphs = undo.enter_context(closing(graphs))
        if is_new:
            self._trial_step(self.plan.largest, calls=min(settings.accumulation, 2))
        self.base_model_id = self.base_model_id or fingerprint(backbone.unet)
        consumed = self._attempts * self.settings.accumulation
        self._stream = islice(batches(self._data, self.settings), consumed, None)

    def _example_batch(self, shape: Shape) -> Batch:
        t = torch.full((shape.samples,), len(self._backbone.schedule) // 2)
        samples = [self._examples[shape].read()] * shape.samples
        return noised(self._backbone, samples, t, torch.Generator())

    def _trial_step(self, shape: Shape, calls: int) -> None:
        """Need as much memory as a step does at most, and change no state or random stream."""
        with self._restoring_optimizer():
            self._dry_optimizer_step()
            self.adapter.zero_grad(set_to_none=self._graphs is None)
            batch, weight = self._example_batch(shape), torch.ones((), device=self._backbone.device)
            for _ in range(calls):
                self.forward_backward(batch, weight)
            self._dry_optimizer_step()
            if self._graphs and self.validator:  # it cannot use the memory that the graphs keep
                self.validator.try_largest()
        self._memory_cap.check()

    @contextmanager
    def _restoring_optimizer(self) -> Iterator[None]:
        """Put the optimizer's state back at the end. The copy waits on the CPU."""
        to_cpu = partial(Tensor.to, device=_CPU, copy=True)
        before = tree_map_only(Tensor, to_cpu, self.optimizer.state_dict())
        try:
            yield
        finally:
            self.optimizer.state.clear()
            self.optimizer.load_state_dict(before)

    def _move_to(self, device: torch.device) -> None:
        self.adapter.zero_grad()
        self.adapter.to(device)
        self.ema = {name: average.to(device) for name, average in self.ema.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict())  # which follows the parameters

    # State

    def state_dict(self) -> StateDict:
        """Return a CPU copy of all that the run needs to go on. See docs/file-format.md."""
        validation = torch.tensor(list(self.validation.items()), dtype=torch.float64).view(-1, 2)
        own = {
            "attempts": torch.tensor(self._attempts),
            "losses": torch.tensor(self.losses, dtype=torch.float32),
            **prefixed("weights", self.adapter.state_dict()),
            **prefixed("average", self.ema),
            **prefixed("optimizer", flatten_optimizer_state(self.optimizer)),
            **prefixed("scaler", self._scaler_state()),
        }
        best = prefixed("best", self.best_weights)
        return on_cpu(prefixed("trainer", own)) | best | {"validation": validation}

    def _scaler_state(self) -> StateDict:
        state = self.scaler.state_dict()
        return {key: torch.tensor(state[key]) for key in ("scale", "_growth_tracker") if state}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Go on from a `state_dict()`. One that is not of this run raises, and changes nothing."""
        self.release_unet()
        own, best = unprefixed("trainer", state), unprefixed("best", state)
        weights, ema, scaler = (unprefixed(part, own) for part in ("weights", "average", "scaler"))
        validate_history(state, self.settings.steps)
        check_like(weights, self.adapter.state_dict())
        check_like(ema, self.ema)
        check_like(best, weights if state["validation"][:, 0].any() else {})
        check_like(scaler, self._scaler_state() if scaler else {})
        moments = {}
        if saved := unprefixed("optimizer", own):
            with self._restoring_optimizer():  # to learn what this optimizer keeps
                self.optimizer.state.clear()
                self._dry_optimizer_step()
                moments = unflatten_optimizer_state(saved, like=self.optimizer)

        self.adapter.load_state_dict(weights)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        self.scaler = self._new_scaler()
        numbers = {key: tensor.item() for key, tensor in scaler.items()}
        self.scaler.load_state_dict(self.scaler.state_dict() | numbers)
        self.ema = {name: ema[name].to(average, copy=True) for name, average in self.ema.items()}
        self._attempts, self.losses = int(own["attempts"]), own["losses"].tolist()
        self.validation = {int(step): loss for step, loss in state["validation"].tolist()}
        self.best_weights, self._snapshot, self._updating = best, dict(state), False

    def snapshot(self) -> StateDict:
        """Return `state_dict()`, and remember it for `recover`."""
        self._snapshot = self.state_dict()
        return self._snapshot

    def recover(self) -> None:
        """Go back to the last snapshot if an update was left half made."""
        if self._updating:
            self.load_state_dict(self._snapshot)
