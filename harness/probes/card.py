"""Nodes that look at a server's card, real or simulated, and take its memory."""

import ctypes
import gc
import json
import os
from typing import Any, ClassVar

import comfy.model_management
import torch


class CardCensus:
    """The bytes and the adapters on the card, and the settings that hold for the whole process."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {}}

    @classmethod
    def IS_CHANGED(cls, **_: Any) -> float:
        return float("nan")

    def run(self, **_: Any) -> Any:
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        cuda = torch.backends.cuda
        settings = {
            "memory fraction": min(torch.cuda.get_per_process_memory_fraction(), 1.0),
            "fp16 accumulation": cuda.matmul.allow_fp16_accumulation,
            "cuDNN attention": cuda.cudnn_sdp_enabled(),
            "in training": comfy.model_management.in_training,
        }
        adapters = [o for o in gc.get_objects() if type(o).__name__ in ("SBA", "UNetAdapter")]
        found = {
            "bytes": torch.cuda.memory_allocated(),
            "adapters": sum(any(p.is_cuda for p in each.parameters()) for each in adapters),
            "settings": settings,
        }
        return {"ui": {"text": [json.dumps(found)]}}


class OtherProgram(CardCensus):
    """Takes all of the card but `leave` bytes from the driver, behind torch's back. 0 quits."""

    _blocks: ClassVar[list[ctypes.c_void_p]] = []

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"leave": ("INT", {"max": 2**40})}}

    def run(self, leave: int = 0, **_: Any) -> Any:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        while self._blocks:
            driver.cuMemFree_v2(self._blocks.pop())
        if leave and (size := torch.cuda.mem_get_info()[0] - leave) > 0:
            block = ctypes.c_void_p()
            if error := driver.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(size)):
                raise RuntimeError(f"The driver refused {size} bytes, with error {error}.")
            self._blocks.append(block)
        return ()


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (CardCensus, OtherProgram)}
