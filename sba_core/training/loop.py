"""The training loop, and all that it needs to go on from where it was."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from random import Random
from typing import Any

import torch
from torch import Tensor

from ..adapter.stacked import UNetAdapter
from ..errors import SBAError
from ..optim.recipe import average_decay, rate_factor
from ..settings import TrainSettings
from .backbone import Backbone
from .numerics import nan_remedy
from .order import batches, by_length
from .samples import Encoded
from .step import Backward, Batch, Step, batch_of, draw_noise
from .team import SOLO, Team

Tensors = Mapping[str, Tensor]

_CENTRING_CAPTIONS = 256


def under(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix.`, without it."""
    start = len(prefix) + 1
    return {name[start:]: t for name, t in tensors.items() if name.startswith(f"{prefix}.")}


def prefixed(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _on_cpu(tensors: Tensors) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def result_of(state: Tensors) -> dict[str, Tensor]:
    """The weights that a trainer's state stands for: their average, if it keeps one."""
    return under("weights", state) | under("average", state)


@torch.no_grad()
def _mean_gate_input(backbone: Backbone, data: Encoded, timesteps: range) -> Tensor:
    t_emb = backbone.embed_time(torch.tensor(timesteps, device=backbone.device))
    spread = data.items[:: math.ceil(len(data.items) / _CENTRING_CAPTIONS)]
    pooled = torch.stack([item.captions[0].read().pooled.clone() for item in spread])
    return torch.cat([t_emb.float().mean(0).cpu(), pooled.float().mean(0)])


class Trainer:
    """Trains an attached adapter, from the start or from an earlier `state()`.

    The pictures, timesteps and noise of each attempt at a step follow from the seed and the
    attempt's number, so that number is all there is to save of the random streams.
    """

    def __init__(
        self,
        backbone: Backbone,
        adapter: UNetAdapter,
        data: Encoded,
        settings: TrainSettings,
        backward: Backward,
        state: Tensors | None = None,
        team: Team = SOLO,
    ) -> None:
        self._backbone, self._adapter, self._settings = backbone, adapter, settings
        self._timesteps = backbone.schedule.between(settings.min_timestep, settings.max_timestep)
        self._step = Step(backbone, adapter, settings, backward, team)
        self._rates = [group["lr"] for group in self._step.optimizer.param_groups]
        self._attempts, self._team = 0, team
        self.losses: list[float] = []
        if not state:
            adapter.centre_gates(_mean_gate_input(backbone, data, self._timesteps))
        named = adapter.named_parameters() if settings.ema else ()
        self._average = {name: p.detach().clone() for name, p in named}
        if state:
            self._restore(state)
        self._stream = islice(batches(data, settings), self._attempts * settings.accumulation, None)

    @property
    def whole(self) -> bool:
        """False if something broke in while the weights were being changed."""
        return not self._step.changing

    def step(self) -> float:
        """Take one step and return its loss, which is all that is read from the device."""
        done, step = len(self.losses), self._step
        for group, rate in zip(step.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * rate_factor(done, self._settings)
        while True:
            loss, skipped = step(*self._next_batches()).tolist()
            # In fp16 a gradient that overflows has lowered the scale, and the next batch is tried.
            failed = skipped and not (math.isfinite(loss) and step.scaler.get_scale() > 1)
            self._attempts += 1
            if not skipped:
                self.losses.append(loss)
                self._update_average()
            step.changing = False
            if failed:
                raise SBAError(
                    f"The loss or its gradient is no longer a number at step {done + 1}. "
                    + nan_remedy("Lower the learning rate", self._backbone.dtype)
                )
            if not skipped:
                return float(loss)

    def _next_batches(self) -> tuple[list[Batch], int]:
        """This process's share of what one process alone would train, and the whole's size."""
        backbone, settings = self._backbone, self._settings
        seed = Random(f"{settings.seed} {self._attempts}").getrandbits(63)
        generator = torch.Generator().manual_seed(seed)
        evenly = bool(settings.min_snr)  # which asks for the opposite
        taken, own, dealt = islice(self._stream, settings.accumulation), [], 0
        for draws in (part for batch in taken for part in by_length(batch)):
            t, weights = backbone.schedule.draw(self._timesteps, len(draws), generator, evenly)
            noise = draw_noise(len(draws), draws[0].item.shape, generator, settings.noise_offset)
            share, dealt = self._team.share(dealt), dealt + len(draws)
            pairs = zip(draws[share], weights[share].tolist(), strict=True)
            if samples := [draw._replace(weight=draw.weight * w).read() for draw, w in pairs]:
                own.append(batch_of(backbone, samples, t[share], noise[share], settings.min_snr))
        return own, dealt

    @torch.no_grad()
    def _update_average(self) -> None:
        decay = average_decay(len(self.losses), self._settings)
        for name, average in self._average.items():
            average.lerp_(self._adapter.get_parameter(name), 1 - decay)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the `with`, the attached adapter is the one that would be saved."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    @torch.no_grad()
    def _exchange(self) -> None:
        self._step.changing = True
        for name, average in self._average.items():
            own = (p := self._adapter.get_parameter(name)).clone()
            p.copy_(average)
            average.copy_(own)
        self._step.changing = False

    def result(self) -> dict[str, Tensor]:
        return _on_cpu(self._adapter.state_dict() | self._average)

    def state(self) -> dict[str, Tensor]:
        """A copy on the CPU."""
        scaler = self._step.scaler.state_dict()
        numbers = {"attempts": self._attempts}
        numbers |= {f"scaler.{key}": scaler[key] for key in ("scale", "_growth_tracker") if scaler}
        for index, values in self._step.optimizer.state_dict()["state"].items():
            numbers |= prefixed(f"optimizer.{index}", values)  # type: ignore[arg-type]
        return _on_cpu(
            {name: torch.as_tensor(number) for name, number in numbers.items()}
            | {"losses": torch.tensor(self.losses, dtype=torch.float32)}
            | prefixed("weights", self._adapter.state_dict())
            | prefixed("average", self._average)
        )

    def _restore(self, state: Tensors) -> None:
        optimizer, scaler = self._step.optimizer, self._step.scaler
        self._attempts, self.losses = int(state["attempts"]), state["losses"].tolist()
        self._adapter.load_state_dict(under("weights", state))
        for name, average in self._average.items():
            average.copy_(state[f"average.{name}"])
        moments: dict[int, dict[str, Any]] = defaultdict(dict)
        for name, tensor in under("optimizer", state).items():
            index, key = name.split(".")
            moments[int(index)][key] = tensor.clone() if tensor.is_floating_point() else int(tensor)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(moments)})
        if scaled := {key: tensor.item() for key, tensor in under("scaler", state).items()}:
            scaler.load_state_dict(scaler.state_dict() | scaled)
