"""An adapter hooked onto a UNet. The UNet's modules, class and keys stay as they are."""

import math
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..errors import SBAError
from .call import AdapterCall
from .stacked import UNetAdapter
from .unet import CallInputs, UNetView

_Self = TypeVar("_Self")
Opens = Callable[[CallInputs], Tensor | None]  # [b]: the samples that it acts on, or None for all


def _no_call() -> AdapterCall | None:
    return None


class Attachment:
    """Adapts every call of the UNet until `remove()`, or the end of a `with` block."""

    def __init__(
        self,
        adapter: UNetAdapter,
        unet: UNetView,
        strength: float = 1.0,
        opens: Opens | None = None,
    ) -> None:
        if not math.isfinite(strength):
            raise SBAError(f"strength must be a finite number, not {strength}.")
        adapter.check_compatible(unet)
        self.adapter, self.strength, self._unet = adapter, strength, unet
        self._inputs, self._opens = CallInputs(), opens
        self._t_emb = torch.empty(0)
        self._call: Callable[[], AdapterCall | None] = _no_call
        self._hooks = [
            unet.module.register_forward_pre_hook(self.before_unet, with_kwargs=True),
            unet.time_mlp.register_forward_hook(self._after_time_mlp),
            unet.text_mlp.register_forward_pre_hook(self._before_text_mlp),
            unet.module.register_forward_hook(self.after_unet),
        ]
        self._layer_hooks: list[RemovableHandle] = []
        self._hook_layers(unet.linears)

    def _hook_layers(self, linears: Mapping[str, nn.Module]) -> None:
        while self._layer_hooks:
            self._layer_hooks.pop().remove()
        for group, layers in enumerate(self.adapter.by_shared_input):
            for position, layer in enumerate(layers):
                hook = partial(self._after_linear, group, position)
                self._layer_hooks.append(linears[layer.name].register_forward_hook(hook))

    def remove(self) -> None:
        for hook in (*self._hooks, *self._layer_hooks):
            hook.remove()
        self._call = _no_call

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def before_unet(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs = self._unet.read_call(*args, **kwargs)
        self._call = _no_call

    def _after_time_mlp(self, _: nn.Module, __: Any, t_emb: Tensor) -> None:
        self._t_emb = t_emb

    def _before_text_mlp(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        context, t_emb, c_emb, *_rest = self._inputs
        t_emb = self._t_emb if t_emb is None else t_emb
        c_emb = args[0][:, : self._unet.c_dim] if c_emb is None else c_emb
        samples = len(args[0])
        z = torch.cat([t_emb.expand(samples, -1), c_emb.expand(samples, -1)], 1)
        call = self._begin(z, context, self._t_emb.dtype)
        self._call = lambda: call

    def _begin(self, z: Tensor, context: Tensor | None, dtype: torch.dtype) -> AdapterCall:
        opened = self._opens(self._inputs) if self._opens else None
        strength = self._strength_now()
        return AdapterCall(self.adapter, z, context, strength=strength, dtype=dtype, opened=opened)

    def _strength_now(self) -> float:
        return self.strength

    def _after_linear(
        self, group: int, position: int, _: nn.Module, args: tuple[Tensor, ...], y: Tensor
    ) -> Tensor:
        call = self._call()
        if call is None:
            raise SBAError(
                "An adapted layer ran outside a call of its UNet, so the adapter has no timestep "
                "or prompt. Call the UNet itself, not its forward method or one of its blocks."
            )
        return call(group, position, args[0], y)

    def after_unet(self, _: nn.Module, __: Any, output: Any) -> None:
        call, self._call, self._inputs = self._call(), _no_call, CallInputs()
        if call is None:  # a step cache answered, and the UNet did not run
            return
        if call.unreached:
            raise SBAError(
                f"{len(call.unreached)} adapted layers, such as {min(call.unreached)}, never ran. "
                "Turn off whatever fuses or skips the UNet's layers."
            )
        sample = output if isinstance(output, Tensor) else output[0]
        if sample.requires_grad:
            # Checkpointed blocks run again in backward, perhaps after other calls. The graph
            # owns this call, and reinstates it when the gradient arrives.
            sample.register_hook(lambda _: setattr(self, "_call", weakref.ref(call)))
