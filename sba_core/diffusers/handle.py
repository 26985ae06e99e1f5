"""An adapter that stays on a diffusers UNet while that is moved, compiled or given LoRAs."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from ..adapter.attachment import Attachment
from ..adapter.call import AdapterCall
from ..adapter.lock import Prompt
from ..adapter.stacked import UNetAdapter
from ..adapter.steering import by_block, over_time
from ..adapter.unet import CallInputs, UNetView
from ..settings import SteerSettings
from .listening import listen, pipelines_of

logger = logging.getLogger("sba")

_LAST_TIMESTEP = 999


class Handle(Attachment):
    """An adapter attached to a diffusers UNet. `strength` may be set at any time."""

    uncentred = False  # if so, the gates are centred on the first batch that is trained

    def __init__(
        self, adapter: UNetAdapter, unet: UNetView, strength: float, steering: SteerSettings
    ) -> None:
        self._steering, self._lock = steering, None if steering.force_open else adapter.lock
        self._positives: Tensor | None = None  # of the prompts that were last encoded
        super().__init__(
            by_block(adapter, steering), unet, strength, self._open_samples if self._lock else None
        )
        self._note_layers()
        pipelines = pipelines_of(unet.module) if self._lock else []
        self._stop_listening = [listen(pipeline, self._on_prompts) for pipeline in pipelines]
        if self._lock and not pipelines:
            logger.warning(
                "No pipeline holds this UNet, so the adapter's lock cannot read prompts, and it "
                "acts on all. Ask adapter.acts_on(prompt), or pass force_open=True."
            )
        torch.compiler.reset()  # compiled code does not notice hooks coming and going

    def remove(self) -> None:
        super().remove()
        while self._stop_listening:
            self._stop_listening.pop()()
        torch.compiler.reset()

    def _on_prompts(self, positives: Tensor, prompts: list[Prompt]) -> None:
        assert self._lock is not None
        self._positives = positives.detach()
        self._shut = torch.tensor([not self._lock.opens(prompt) for prompt in prompts])

    def _open_samples(self, inputs: CallInputs) -> Tensor | None:
        """Give each pass over a picture the answer for its positive prompt.

        A pipeline's batch holds each pass's pictures in turn, and ends in the positive ones. Any
        other batch has words that are not known.
        """
        context, positives = inputs.context, self._positives
        if context is None or positives is None or context.shape[1:] != positives.shape[1:]:
            return None
        passes, rest = divmod(len(context), len(positives))
        if rest:
            return None
        known = (context[-len(positives) :] == positives.to(context)).flatten(1).all(1)
        return (known & self._shut.to(known.device)).logical_not().repeat(passes)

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
