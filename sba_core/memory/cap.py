"""Holding torch to a share of a card. Past the card's end, Windows spills into RAM and crawls."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class MemoryCap:
    """Holds the allocator's pool to a limit under cudaMallocAsync, ComfyUI's default.

    There torch's own cap counts only what is in use, not what is reserved, so the pool can grow.
    """

    device: torch.device
    pool_limit: int | None = None  # bytes; None where torch's own cap is enough

    def _is_exceeded(self) -> bool:
        if self.pool_limit is None:
            return False
        return torch.cuda.memory_reserved(self.device) > self.pool_limit

    def check(self) -> None:
        """Raise if the work so far has needed more. The pool does not shrink by itself."""
        if self._is_exceeded():
            raise torch.OutOfMemoryError("The allocator's pool ran out of memory.")

    def trim(self) -> None:
        """Give back what the pool does not use, if it has grown too large. Only that waits."""
        if self._is_exceeded():
            torch.cuda.empty_cache()


@contextmanager
def memory_cap(more: int, device: torch.device) -> Iterator[MemoryCap]:
    """Within the `with`, torch runs out of memory beyond `more` new bytes on a CUDA device."""
    if device.type != "cuda":
        yield MemoryCap(device)
        return
    with torch.cuda.device(device):
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(device).total_memory
        before = min(torch.cuda.get_per_process_memory_fraction(), 1.0)
        limit = torch.cuda.memory_reserved() + more
        pooled = torch.cuda.get_allocator_backend() == "cudaMallocAsync"
        torch.cuda.set_per_process_memory_fraction(min(before, limit / total))
        try:
            yield MemoryCap(device, limit if pooled else None)
        finally:
            torch.cuda.set_per_process_memory_fraction(before)
