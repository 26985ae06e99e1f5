"""Counting a step's operations, and measuring its time and its peak memory."""

import ctypes
import platform
import time
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# A view, and what an optimizer calls once for each tensor, in its first step only.
_UNCOUNTED = ("_unsafe_view", "zeros", "zeros_like")


def keep_freed_memory(size: int) -> None:
    """Make glibc cache memory as CUDA's allocator does, or page faults would decide the times."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        for option, value in ((trim_threshold, -1), (mmap_max, 0)):
            ctypes.CDLL(None).mallopt(option, value)
        torch.ones(size, dtype=torch.uint8)  # or the first trainer would pay for growing the heap


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class Operations(TorchDispatchMode):
    """Counts what is dispatched, views apart, and notes which of `weights` is read."""

    def __init__(self, weights: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.count, self.bytes_read = 0, 0
        self._unread = {weight.data_ptr(): weight.nbytes for weight in weights}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled regions would run eagerly while they are watched

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.count += not func.is_view and func.namespace != "profiler" and name not in _UNCOUNTED
        for argument in tree_leaves(args) if self._unread else ():
            if isinstance(argument, Tensor):
                self.bytes_read += self._unread.pop(argument.data_ptr(), 0)
        return func(*args, **(kwargs or {}))


class Allocations:
    """The most bytes that torch's allocator holds at once, of those asked for in the `with`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.peak = device, 0

    def __enter__(self) -> "Allocations":
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            self._before = torch.cuda.memory_allocated(self._device)
        else:
            self._profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
            self._profile.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._device.type == "cuda":
            self.peak = torch.cuda.max_memory_allocated(self._device) - self._before
            return
        self._profile.__exit__(*error)
        results: Any = self._profile.kineto_results
        changes = [e for e in results.events() if e.name() == "[memory]"]
        changes.sort(key=lambda event: event.start_ns())
        self.peak = max(accumulate(event.nbytes() for event in changes), default=0)
