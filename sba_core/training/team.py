"""The processes that train one adapter together. The first of them, the leader, alone writes."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import SBAError

_PATIENCE = timedelta(minutes=30)  # with a process that is silent, but still connected


class LostContactError(SBAError):
    pass


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostContactError("Another of the run's processes has stopped.") from error


@dataclass(frozen=True)
class Team:
    """Every process must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, dealt: int = 0) -> slice:
        """This process's items, when they are dealt in turn after so many others."""
        return slice((self.rank - dealt) % self.size, None, self.size)

    def add_up(self, *tensors: Tensor) -> None:
        """Replace each by its sum over the processes, in one reduction."""
        if self.size == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with _talking():
            # A roll call, while a card works off its queue. It fails at once if a process has
            # gone, where NCCL would wait out its time limit and then kill this one unsaved.
            dist.all_reduce(torch.zeros(1))
            dist.all_reduce(flat)
        for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))

    def told(self, data: bytes, by: int = 0) -> bytes:
        """The `data` of one process, in them all."""
        if self.size == 1:
            return data
        with _talking():
            dist.broadcast(length := torch.tensor(len(data)), by)
            buffer = np.frombuffer(bytearray(data if by == self.rank else int(length)), np.uint8)
            if length:
                dist.broadcast(torch.from_numpy(buffer), by)
        return buffer.tobytes()

    def agree(self, values: Mapping[str, object]) -> None:
        ours = json.dumps(values).encode()
        theirs = json.loads(self.told(ours))
        if names := [name for name, value in json.loads(ours).items() if theirs.get(name) != value]:
            raise SBAError(
                f"This process differs from the first in: {', '.join(names)}. Give every machine "
                "the same command, model and pictures."
            )


SOLO = Team()


@contextmanager
def joined(rank: int, size: int) -> Iterator[Team]:
    """At the address, and on the card, that torchrun's environment variables name."""
    if size == 1:
        yield SOLO
        return
    if cards := torch.cuda.device_count():
        if (card := int(os.environ.get("LOCAL_RANK", 0))) >= cards:
            raise SBAError(f"There are more processes than the {cards} cards. Start one for each.")
        torch.cuda.set_device(card)
    elif torch.accelerator.is_available():
        raise SBAError("Several processes can train only on NVIDIA or AMD cards, or on CPUs.")
    backend = "cpu:gloo,cuda:nccl" if cards and dist.is_nccl_available() else "gloo"
    try:
        dist.init_process_group(backend, timeout=_PATIENCE, world_size=size, rank=rank)
    except (RuntimeError, ValueError) as error:
        raise SBAError(f"The {size} processes cannot reach each other: {error}") from error
    team = Team(rank, size)
    # NCCL takes its memory on first use, which has to be before the planner looks.
    team.add_up(torch.zeros(1, device="cuda" if cards else "cpu"))
    try:
        yield team
    finally:
        dist.destroy_process_group()
