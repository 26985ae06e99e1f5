"""Data-parallel training. The main process writes the files, and the workers write none."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..data.cache import DiskCache
from ..errors import SBAError
from ..prefetch import prefetch_map
from ..progress import Listener

T = TypeVar("T")
R = TypeVar("R")

_TIMEOUT = timedelta(minutes=30)  # with a process that is silent, but still connected


class LostContactError(SBAError):
    pass


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostContactError("Another of the run's processes has stopped.") from error


@dataclass(frozen=True)
class ProcessGroup:
    """The processes of one run. Each must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, dealt: int = 0) -> slice:
        """Select this process's items, when they are dealt in turn after so many others."""
        return slice((self.rank - dealt) % self.size, None, self.size)

    def all_reduce(self, *tensors: Tensor) -> None:
        """Replace each by its sum over the processes, in one reduction."""
        if self.size == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with _communicating():
            # A roll call, while a card works off its queue. It fails at once if a process has
            # gone, where NCCL would wait out its time limit and then kill this one unsaved.
            dist.all_reduce(torch.zeros(1))
            dist.all_reduce(flat)
        for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))

    def broadcast(self, data: bytes, src: int = 0) -> bytes:
        """Return the `data` of process `src`, in every process."""
        if self.size == 1:
            return data
        with _communicating():
            dist.broadcast(length := torch.tensor(len(data)), src)
            buffer = np.frombuffer(bytearray(data if src == self.rank else int(length)), np.uint8)
            if length:
                dist.broadcast(torch.from_numpy(buffer), src)
        return buffer.tobytes()

    def check_same(self, values: Mapping[str, object]) -> None:
        ours = json.dumps(values).encode()
        theirs = json.loads(self.broadcast(ours))
        if names := [name for name, value in json.loads(ours).items() if theirs.get(name) != value]:
            raise SBAError(
                f"This process differs from the first in: {', '.join(names)}. Give every machine "
                "the same command, model and pictures."
            )


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def init_process_group(rank: int, size: int) -> Iterator[ProcessGroup]:
    """Join the group, at the address and on the card that torchrun's variables name."""
    if size == 1:
        yield SINGLE_PROCESS
        return
    if cards := torch.cuda.device_count():
        if (card := int(os.environ.get("LOCAL_RANK", 0))) >= cards:
            raise SBAError(f"There are more processes than the {cards} cards. Start one for each.")
        torch.cuda.set_device(card)
    elif torch.accelerator.is_available():
        raise SBAError("Several processes can train only on NVIDIA or AMD cards, or on CPUs.")
    backend = "cpu:gloo,cuda:nccl" if cards and dist.is_nccl_available() else "gloo"
    try:
        dist.init_process_group(backend, timeout=_TIMEOUT, world_size=size, rank=rank)
    except (RuntimeError, ValueError) as error:
        raise SBAError(f"The {size} processes cannot reach each other: {error}") from error
    group = ProcessGroup(rank, size)
    # NCCL takes its memory on first use, which has to be before the planner looks.
    group.all_reduce(torch.zeros(1, device="cuda" if cards else "cpu"))
    try:
        yield group
    finally:
        dist.destroy_process_group()


def fill_cache(
    jobs: Sequence[T],
    *,
    phase: str,
    prepare: Callable[[T], R],
    finish: Callable[[T, R], object],
    keys_of: Callable[[T], Sequence[str]],
    cache: DiskCache,
    group: ProcessGroup,
    listener: Listener,
) -> None:
    """Run `prefetch_map` over jobs that fill the cache, after each process has done a share.

    The machines need not share a disk: an entry that any of them lacks is broadcast.
    """

    def prepare_own(turn: Sequence[T]) -> list[R]:
        return [prepare(job) for job in turn[group.share()]]

    def finish_and_broadcast(turn: Sequence[T], prepared: list[R]) -> None:
        for job, ready in zip(turn[group.share()], prepared, strict=True):
            finish(job, ready)
        entries = [(maker, key) for maker, job in enumerate(turn) for key in keys_of(job)]
        group.all_reduce(torch.zeros(1))  # on a shared disk, all is there after this barrier
        group.all_reduce(lacking := torch.tensor([int(not cache.has(key)) for _, key in entries]))
        for (maker, key), wanted in zip(entries, lacking.tolist(), strict=True):
            if wanted:
                own = cache.get(key) if maker == group.rank else None
                if (data := group.broadcast(own or b"", src=maker)) and not own:
                    cache.put(key, data)

    if group.size > 1:
        turns = [jobs[start : start + group.size] for start in range(0, len(jobs), group.size)]
        shared = f"{phase}, {group.size} at a time"
        prefetch_map(shared, turns, prepare_own, finish=finish_and_broadcast, listener=listener)
    prefetch_map(phase, jobs, prepare=prepare, finish=finish, listener=listener)
