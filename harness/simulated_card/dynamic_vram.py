"""A stand-in for aimdo, the C library behind ComfyUI's dynamic VRAM, whose Python runs as it is.

The real one works in pages of 32 MB, and evicts weights whenever torch wants their memory. This
one works layer by layer. It evicts when ComfyUI asks, and when a layer is used on a full card.
"""

import ctypes
import itertools
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import comfy_aimdo.control

from .card import Card

HEADROOM = 2**30  # bytes that weights leave free for torch, which cannot evict them here
_MAP_NORESERVE = 0x4000


@dataclass
class _Space:
    """A range of addresses. For a model's, `resident` has its layers' sizes and signatures."""

    memory: mmap.mmap
    file: int
    resident: dict[int, tuple[int, int]] = field(default_factory=dict)  # by offset


def _read(file: int, start: int, size: int, *addresses: int | None) -> bool:
    for address in filter(None, addresses):
        ctypes.memmove(address, os.pread(file, size, start), size)
    return True


class _Aimdo:
    """Each method is one of the library's functions. Every handle is its memory's address."""

    def __init__(self, card: Card) -> None:
        self._card, self._signatures = card, itertools.count(1)
        self._spaces: dict[int, _Space] = {}

    def __getattr__(self, name: str) -> Callable[..., int]:
        """All other functions just succeed."""
        return lambda *_: 1

    def _reserve(self, size: int, file: int = -1) -> int:
        memory = mmap.mmap(file, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._spaces[address] = _Space(memory, file)
        return address

    def _evict(self, vbar: int, offset: int) -> int:
        size, _ = self._spaces[vbar].resident.pop(offset)
        ctypes.memset(vbar + offset, 255, size)  # it reads as NaN from now on
        self._card.used -= size
        return size

    def vbar_allocate(self, _: Any, size: int, device: int) -> int:
        return self._reserve(size + 2**20)

    def vbar_get(self, _: Any, vbar: int) -> int:
        return vbar

    def vbar_fault(self, _: Any, vbar: int, offset: int, size: int, signature: Any) -> int:
        """1 if the layer has no room, and so must be streamed. A new signature means: fill it."""
        card, resident = self._card, self._spaces[vbar].resident
        if offset in resident and card.used > card.capacity - HEADROOM:
            self._evict(vbar, offset)
        if offset not in resident:
            if card.used + size > card.capacity - HEADROOM:
                return 1
            resident[offset] = size, next(self._signatures)
            card.used += size
        signature[0] = resident[offset][1]
        return 0

    def vbar_free_memory(self, _: Any, vbar: int, wanted: int) -> int:
        freed, resident = 0, self._spaces[vbar].resident
        while resident and freed < wanted:
            freed += self._evict(vbar, next(reversed(resident)))
        return freed

    def vbar_free(self, context: Any, vbar: int) -> None:
        self.vbar_free_memory(context, vbar, self._card.capacity)

    def vbar_loaded_size(self, _: Any, vbar: int) -> int:
        return sum(size for size, _ in self._spaces[vbar].resident.values())

    def vbars_analyze(self, context: Any, *_: Any) -> int:
        return sum(self.vbar_loaded_size(context, vbar) for vbar in list(self._spaces))

    def vrambuf_create(self, device: int, size: int) -> int:
        return self._reserve(size)

    def vrambuf_get(self, buffer: int) -> int:
        return buffer

    def hostbuf_allocate(self, prewarm: int, size: int, cold: bool) -> int:
        return self._reserve(size + 2**26)

    def hostbuf_get_raw_address(self, buffer: int) -> int:
        return buffer

    def hostbuf_extend(self, buffer: int, size: int, _: Any, __: Any, growth: Any) -> int:
        growth._obj.value = size
        return buffer

    def hostbuf_read_file_slice(
        self, buffer: int, _: Any, file: int, start: int, size: int, offset: int, *rest: Any
    ) -> bool:
        _stream, on_card = rest
        return _read(file, start, size, buffer + offset, on_card)

    def hostbuf_file_reader_read(
        self, _: Any, file: int, start: int, size: int, *rest: Any
    ) -> bool:
        _stream, on_card, _cold = rest
        return _read(file, start, size, on_card)

    def model_mmap_allocate(self, path: bytes) -> int:
        file = os.open(path, os.O_RDONLY)
        return self._reserve(os.fstat(file).st_size, file)

    def model_mmap_get(self, mapping: int) -> int:
        return mapping

    def model_mmap_get_file_handle(self, mapping: int) -> int:
        return self._spaces[mapping].file


class _Library:
    """Gives plain functions, on which aimdo's Python can set `argtypes` as it does on ctypes'."""

    def __init__(self, aimdo: _Aimdo) -> None:
        self._aimdo = aimdo

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(getattr(self._aimdo, name))


def replace_aimdo(card: Card) -> None:
    comfy_aimdo.control.lib = _Library(_Aimdo(card))
