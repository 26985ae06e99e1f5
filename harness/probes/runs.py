"""Nodes that watch and disturb a run, and reach what no stock node reaches on a miniature."""

import gc
import json
import urllib.request
import weakref
from collections.abc import Callable
from typing import Any

import comfy.cldm.cldm
import comfy.controlnet
import comfy.ops
import torch
from comfy.cli_args import args
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.patcher_extension import CallbacksMP
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook


def _interrupt(gradient: Tensor) -> Tensor:
    request = urllib.request.Request(f"http://127.0.0.1:{args.port}/interrupt", b"{}")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
    return gradient


def _run_out(_: Tensor) -> Tensor:
    raise torch.OutOfMemoryError


_EVENTS = {"interrupt": _interrupt, "nan": lambda gradient: gradient * torch.nan, "oom": _run_out}


class Census:
    """The bytes of all live tensors, and the hooks and replaced forwards on the UNet."""

    RETURN_TYPES: tuple[str, ...] = ()
    FUNCTION, OUTPUT_NODE = "run", True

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


def _in_the_middle(action: Callable[[Tensor], bool]) -> None:
    """Give `action` the middle block's output in every UNet call, until it returns True.

    The hooks are on all modules, as training may work on a copy of the UNet.
    """
    middle = None

    def before(module: Any, _: Any) -> None:
        nonlocal middle
        if isinstance(module, UNetModel):
            middle = weakref.ref(module.middle_block[1])

    def after(module: Any, _: Any, y: Tensor) -> None:
        if middle and module is middle() and action(y):
            for hook in hooks:
                hook.remove()

    hooks = register_module_forward_pre_hook(before), register_module_forward_hook(after)


class InBackward(Census):
    """Once, when the next run's backward of that step has come as far as the UNet's middle."""

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"event": ("STRING",), "step": ("INT",)}}

    def run(self, model: Any = None, event: str = "", step: int = 0, **_: Any) -> Any:
        calls = 0

        def count(y: Tensor) -> bool:
            nonlocal calls
            calls += y.requires_grad
            if due := calls == step + 1:  # the first is the trial, and belongs to no step
                y.register_hook(_EVENTS[event])
            return due

        _in_the_middle(count)
        return ()


class CancelInForward(Census):
    """Once, in the middle of the next call of a UNet."""

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {}}

    def run(self, model: Any = None, **_: Any) -> Any:
        _in_the_middle(lambda y: _interrupt(y) is y)
        return ()


class Offloaded(Census):
    """Samples as on a full card: every weight is cast and patched as it is used."""

    RETURN_TYPES, OUTPUT_NODE = ("MODEL",), False

    def run(self, model: Any, **_: Any) -> Any:
        def offload(loaded: Any) -> None:
            loaded.partially_unload(loaded.offload_device, loaded.model_size())
            if not loaded.model.model_lowvram:
                raise RuntimeError("Nothing was offloaded.")

        (model := model.clone()).add_callback(CallbacksMP.ON_PRE_RUN, offload)
        return (model,)


class WithoutRereading(Census):
    """The MODEL as a loader gives it that sets no `cached_patcher_init`."""

    RETURN_TYPES, OUTPUT_NODE = ("MODEL",), False

    def run(self, model: Any, **_: Any) -> Any:
        (model := model.clone()).cached_patcher_init = None
        return (model,)


class RandomControlNet(Census):
    """ComfyUI's own class, at the model's size. Its loader knows only full-size files."""

    RETURN_TYPES, OUTPUT_NODE = ("CONTROL_NET",), False

    def run(self, model: Any, **_: Any) -> Any:
        shape = model.model.model_config.unet_config | {"operations": comfy.ops.manual_cast}
        net, generator = comfy.cldm.cldm.ControlNet(hint_channels=3, **shape), torch.Generator()
        for p in net.parameters():
            p.normal_(std=0.05, generator=generator)
        return (comfy.controlnet.ControlNet(net, load_device=model.load_device),)


class OtherPacksEncode(Census):
    """Encodes as packs with a BREAK keyword do: part by part, joined, and without the extras."""

    RETURN_TYPES, OUTPUT_NODE = ("CONDITIONING",), False

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"clip": ("CLIP",), "text": ("STRING",)}}

    def run(self, model: Any = None, clip: Any = None, text: str = "", **_: Any) -> Any:
        own = clip.clone()
        tokenizers = {"l": own.tokenizer.clip_l, "g": own.tokenizer.clip_g}
        parts = [
            own.encode_from_tokens(
                {name: each.tokenize_with_weights(part) for name, each in tokenizers.items()},
                return_pooled=True,
            )
            for part in text.split("BREAK")
        ]
        return ([[torch.cat([part[0] for part in parts], 1), {"pooled_output": parts[0][1]}]],)


_NODES = (
    OtherPacksEncode,
    Census,
    InBackward,
    CancelInForward,
    Offloaded,
    WithoutRereading,
    RandomControlNet,
)
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
