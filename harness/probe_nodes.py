"""A node pack for a test server, to reach inside a run at an exact moment."""

import gc
import json
import urllib.request
from typing import Any

import torch
from comfy.cli_args import args
from torch import Tensor


def _interrupt(gradient: Tensor) -> Tensor:
    request = urllib.request.Request(f"http://127.0.0.1:{args.port}/interrupt", b"{}")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
    return gradient


def _run_out(_: Tensor) -> Tensor:
    raise torch.OutOfMemoryError


_EVENTS = {"interrupt": _interrupt, "nan": lambda gradient: gradient * torch.nan, "oom": _run_out}


class Census:
    """The bytes of all live tensors, and the hooks and replaced forwards on the UNet."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    @classmethod
    def IS_CHANGED(cls, **_: Any) -> float:
        return float("nan")

    def run(self, model: Any, **_: Any) -> Any:
        gc.collect()
        tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
        tensors = [t for t in tensors if type(t) is Tensor or isinstance(t, torch.nn.Parameter)]
        tensors = [t for t in tensors if not isinstance(t, torch._subclasses.FakeTensor)]
        storages = [t.untyped_storage() for t in tensors if t.device.type != "meta"]
        hooks = sum(
            len(m._forward_hooks) + len(m._forward_pre_hooks) + ("forward" in vars(m))
            for m in model.model.modules()
        )
        size = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        return {"ui": {"text": [json.dumps([size, hooks])]}}


class InBackward(Census):
    """Once, when the next run's backward of that step has come as far as the UNet's middle."""

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "event": ("STRING",), "step": ("INT",)}}

    def run(self, model: Any, event: str = "", step: int = 0, **_: Any) -> Any:
        calls = 0

        def count(_: Any, __: Any, y: Tensor) -> None:
            nonlocal calls
            calls += y.requires_grad
            if calls == step + 1:  # the first is the trial, and belongs to no step
                hook.remove()
                y.register_hook(_EVENTS[event])

        hook = model.model.diffusion_model.middle_block[1].register_forward_hook(count)
        return ()


NODE_CLASS_MAPPINGS = {"InBackward": InBackward, "Census": Census}
