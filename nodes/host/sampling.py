"""An adapter on a MODEL.

Clones of a MODEL share one UNet but own their wrappers. So the adapter is a wrapper that hooks
the UNet for the length of each call: no other branch of the graph ever sees it.
"""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple
from uuid import UUID

import comfy.model_patcher
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY
from torch import Tensor, nn

from ...sba_core.adapter.attachment import Attachment, Opens, by_text
from ...sba_core.adapter.lock import Lock
from ...sba_core.adapter.stacked import UNetAdapter
from ...sba_core.adapter.steering import by_block, over_time
from ...sba_core.settings import SteerSettings
from .guards import guard_weights
from .guidance import follow_positives
from .unet import linear_paths, view_of_unet

_KEY = "sba"


class SBA(nn.ParameterList):
    """An adapter's weights as ComfyUI loads them, and under the name that its log shows.

    ComfyUI moves and replaces the parameters of what it loads, so it gets new ones on the same
    memory, and the adapter that other nodes hold stays as it is. They are plain and in one module
    without children: dynamic VRAM cannot restore a subclass, and never unloads a parent's.
    """

    def __init__(self, adapter: UNetAdapter) -> None:
        tensors = adapter.state_dict().values()
        with torch.inference_mode(False):  # ComfyUI also moves them outside that mode
            super().__init__(nn.Parameter(tensor.data, requires_grad=False) for tensor in tensors)


class _Plan(NamedTuple):
    """What the adapters need to know about one run of a sampler."""

    opened: dict[UUID, frozenset[Lock]]
    noisiest: float  # timesteps
    cleanest: float


class AdapterWrapper:
    """Adapts each UNet call. It must have no `to`: ComfyUI would pass the dtype, even fp8."""

    def __init__(
        self,
        model: Any,
        original: UNetAdapter,
        strength: float,
        paths: dict[str, str],
        steering: SteerSettings,
        on_silent: Callable[[UNetAdapter], None] | None,
    ) -> None:
        self.original, self.adapter = original, by_block(original, steering)
        self.strength, self.steering = strength, steering
        self.lock = None if steering.force_open else original.lock
        self._paths, self._on_silent, self._silent = paths, on_silent, False
        self._names = list(self.adapter.state_dict())
        self._patcher = comfy.model_patcher.CoreModelPatcher(
            SBA(self.adapter), model.load_device, torch.device("cpu")
        )

    def models(self) -> list[Any]:
        """Return what ComfyUI is to load and unload with the model, and count the memory of."""
        return [self._patcher]

    def begin(self, plan: _Plan) -> None:
        """Say when the lock shuts, and not again while it stays shut."""
        silent = bool(self.lock) and not any(self.lock in locks for locks in plan.opened.values())
        if silent and not self._silent and self._on_silent:
            self._on_silent(self.original)
        self._silent = silent

    def _steered(self, x: Tensor, t: Tensor, options: dict[str, Any]) -> tuple[float, Opens | None]:
        plan, uuids = options.get(_KEY) or _Plan({}, 999, 0), options.get("uuids", [None])
        strength = self.strength
        if self.steering.is_timed:
            progress = (plan.noisiest - float(t[0])) / (plan.noisiest - plan.cleanest)
            strength *= over_time(self.steering, progress)
        if not self.lock or not all(uuid in plan.opened for uuid in uuids):
            return strength, by_text(self.lock)
        opened = [self.lock in plan.opened[uuid] for uuid in uuids]
        if len(set(opened)) == 1:
            factor = 1.0 if opened[0] else 0.0
            return strength * factor, None
        return strength, lambda _: torch.tensor(opened).repeat_interleave(len(x) // len(opened))

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        x, timesteps, _, _, _, options = args
        strength, opens = self._steered(x, timesteps, options)
        if strength == 0:
            return executor(*args, **kwargs)
        view = view_of_unet(unet := executor.class_obj, self._paths)
        loaded = self.adapter.with_tensors(dict(zip(self._names, self._patcher.model, strict=True)))
        with Attachment(loaded, view, strength, opens) as attached:
            # The UNet's call is already under way, so its own two hooks would come too late.
            attached.before_unet(unet, args, kwargs)
            output = executor(*args, **kwargs)
            attached.after_unet(unet, args, output)
        return output


def _planned(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Plan a sampler's run, in the guider's own copies of the conditionings and options."""
    guider = executor.class_obj
    wrappers = adapters_on(guider.model_patcher)
    opened = follow_positives(guider.conds, [w.lock for w in wrappers if w.lock])
    noise = guider.model_patcher.get_model_object("model_sampling")
    plan = _Plan(opened, *(float(noise.timestep(s)) for s in (noise.sigma_max, noise.sigma_min)))
    for wrapper in wrappers:
        wrapper.begin(plan)
    guider.model_options["transformer_options"][_KEY] = plan
    return executor(*args, **kwargs)


def _eagerly(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Run uncompiled, or a graph of the bare UNet would be reused and the adapter be lost."""
    with torch.compiler.set_stance("force_eager"):
        return executor(*args, **kwargs)


def _say_if_compiled(model: Any) -> None:
    if model.get_wrappers(WrappersMP.APPLY_MODEL, COMPILE_KEY):
        logging.warning("A model with an SBA runs uncompiled: TorchCompileModel has no effect.")


def with_adapter(
    model: Any,
    adapter: UNetAdapter,
    strength: float = 1.0,
    steering: SteerSettings | None = None,
    on_silent: Callable[[UNetAdapter], None] | None = None,
) -> Any:
    """Return an adapted clone. `on_silent` is told when a sampler's prompts leave it locked."""
    paths, steering = linear_paths(model), steering or SteerSettings()
    adapter.check_compatible(view_of_unet(model.model.diffusion_model, paths))
    adapted = model.clone()
    if strength != 0:
        wrapper = AdapterWrapper(model, adapter, strength, paths, steering, on_silent=on_silent)
        adapted.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, _KEY, wrapper)
        adapted.set_model_patch(wrapper, _KEY)
        if not model.get_wrappers(WrappersMP.APPLY_MODEL, _KEY):
            adapted.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _KEY, _eagerly)
            adapted.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, _planned)
            adapted.add_callback_with_key(CallbacksMP.ON_PRE_RUN, _KEY, _say_if_compiled)
            adapted.add_callback_with_key(CallbacksMP.ON_CLONE, _KEY, guard_weights)
            guard_weights(model, adapted)
    return adapted


def adapters_on(model: Any) -> list[AdapterWrapper]:
    return list(model.get_wrappers(WrappersMP.DIFFUSION_MODEL, _KEY))


def without_adapter(model: Any, adapter: UNetAdapter) -> Any:
    bare = model.clone()
    for wrapper in adapters_on(model):
        if wrapper.original is adapter:
            bare.get_wrappers(WrappersMP.DIFFUSION_MODEL, _KEY).remove(wrapper)
            bare.model_options["transformer_options"]["patches"][_KEY].remove(wrapper)
    return bare
