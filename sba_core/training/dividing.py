"""Dividing the encoding among a team, whose machines need not share a disk."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ..ahead import work_through
from ..data.store import Store
from ..progress import Listener
from .team import Team

T = TypeVar("T")
R = TypeVar("R")


def work_through_together(
    team: Team,
    store: Store,
    keys_of: Callable[[T], Sequence[str]],
    phase: str,
    jobs: Sequence[T],
    prepare: Callable[[T], R],
    finish: Callable[[T, R], object],
    listener: Listener,
) -> None:
    """As `work_through`, for jobs that fill the store. Each process first does a share of them."""

    def prepare_own(turn: Sequence[T]) -> list[R]:
        return [prepare(job) for job in turn[team.share()]]

    def finish_and_pass_on(turn: Sequence[T], prepared: list[R]) -> None:
        for job, ready in zip(turn[team.share()], prepared, strict=True):
            finish(job, ready)
        entries = [(maker, key) for maker, job in enumerate(turn) for key in keys_of(job)]
        team.add_up(torch.zeros(1))  # on a shared disk, all is there once all have come this far
        team.add_up(lacking := torch.tensor([int(not store.has(key)) for _, key in entries]))
        for (maker, key), wanted in zip(entries, lacking.tolist(), strict=True):
            if wanted:
                data = team.told(store.get(key) or b"" if maker == team.rank else b"", maker)
                if data and maker != team.rank:
                    store.put(key, data)

    if team.size > 1:
        turns = [jobs[start : start + team.size] for start in range(0, len(jobs), team.size)]
        work_through(
            f"{phase}, {team.size} at a time", turns, prepare_own, finish_and_pass_on, listener
        )
    work_through(phase, jobs, prepare, finish, listener)
