"""Working ahead of a loop in threads, behind a progress bar."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from .progress import Listener, Progress

T = TypeVar("T")
R = TypeVar("R")

_WORKERS = min(8, os.cpu_count() or 1)


def prefetch_map(
    phase: str,
    jobs: Sequence[T],
    prepare: Callable[[T], R],
    finish: Callable[[T, R], object],
    listener: Listener,
) -> None:
    """`finish` each job in order on this thread, while others `prepare` the next few."""
    if not jobs:
        return
    listener(Progress(phase, 0, len(jobs)))
    pool = ThreadPoolExecutor(_WORKERS)
    try:
        started = (pool.submit(prepare, job) for job in jobs)
        waiting = deque(islice(started, 2 * _WORKERS))
        for done, job in enumerate(jobs, 1):
            waiting.extend(islice(started, 1))
            finish(job, waiting.popleft().result())
            listener(Progress(phase, done, len(jobs)))
    finally:
        pool.shutdown(cancel_futures=True)
