"""An adapter that stays on a diffusers UNet while that is moved, compiled or given LoRAs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..adapter.attachment import Attachment
from ..adapter.call import AdapterCall
from ..adapter.lock import Lock
from ..adapter.stacked import UNetAdapter
from ..adapter.steering import by_block, over_time
from ..adapter.unet import UNetView
from ..settings import SteerSettings

_LAST_TIMESTEP = 999


def _with_guidance(lock: Lock, inputs: Any) -> Tensor:
    """Open the lock for a pipeline's batch: negative prompts, then positive, on equal latents.

    Each negative follows its positive, or guidance would multiply the adapter's effect.
    """
    opened = lock.opens(inputs.context)
    if len(opened) % 2:
        return opened
    (first, second), (negative, positive) = inputs.latents.flatten(1).chunk(2), opened.chunk(2)
    return torch.cat([negative | positive & (first == second).all(1), positive])


class Handle(Attachment):
    """An adapter attached to a diffusers UNet. `strength` may be set at any time."""

    uncentred = False  # if so, the gates are centred on the first batch that is trained

    def __init__(
        self, adapter: UNetAdapter, unet: UNetView, strength: float, steering: SteerSettings
    ) -> None:
        lock = None if steering.force_open else adapter.lock
        opens = partial(_with_guidance, lock) if lock else None
        self._steering = steering
        super().__init__(by_block(adapter, steering), unet, strength, opens)
        self._note_layers()
        torch.compiler.reset()  # compiled code does not notice hooks coming and going

    def remove(self) -> None:
        super().remove()
        torch.compiler.reset()

    def _note_layers(self) -> None:
        paths = (layer.name.rpartition(".") for layer in self.adapter.layers)
        parents = [(self._unet.module.get_submodule(path), leaf) for path, _, leaf in paths]
        self._places = [(parent, leaf, getattr(parent, leaf)) for parent, leaf in parents]

    def before_unet(self, unet: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if any(parent._modules[leaf] is not layer for parent, leaf, layer in self._places):
            self._hook_layers(dict(unet.named_modules()))  # PEFT wraps them, and unwraps them
            self._note_layers()
        super().before_unet(unet, args, kwargs)

    def _strength_now(self) -> float:
        if not self._steering.is_timed:
            return self.strength
        timestep = float(torch.as_tensor(self._inputs.timestep).flatten()[0])
        return self.strength * over_time(self._steering, 1 - timestep / _LAST_TIMESTEP)

    def _begin(self, z: Tensor, context: Tensor | None, dtype: torch.dtype) -> AdapterCall:
        adapter = self.adapter
        if adapter.gate_centre.device != z.device:
            with torch.inference_mode(False):
                adapter.to(z.device)
        if self.uncentred and torch.is_grad_enabled():
            adapter.centre_gates(z.float().mean(0))
            self.uncentred = False
        return super()._begin(z, context, dtype)
