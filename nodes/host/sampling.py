"""An adapter on a MODEL.

Clones of a MODEL share one UNet but own their wrappers. So the adapter is a wrapper that hooks
the UNet for the length of each call: no other branch of the graph ever sees it.
"""

import logging
from collections.abc import Callable
from typing import Any, Literal, NamedTuple
from uuid import UUID
from weakref import WeakKeyDictionary

import comfy.model_patcher
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY
from torch import Tensor, nn

from ...sba_core.adapter.attachment import Attachment, Opens
from ...sba_core.adapter.lock import Lock, Prompt
from ...sba_core.adapter.stacked import UNetAdapter
from ...sba_core.adapter.steering import by_block, over_time
from ...sba_core.model.lineage import Lineage
from ...sba_core.settings import SteerSettings
from ...sba_core.triggers import split_triggers
from .guards import guard_weights
from .guidance import assign_locks
from .lineage import lineage_of
from .prompts import ROUTED, words_of
from .unet import linear_paths, view_of_unet

_KEY = "sba"
_lineages = WeakKeyDictionary[Any, Lineage]()  # by MODEL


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


class Usage(NamedTuple):
    """What an adapter does in one run of a sampler."""

    state: Literal["unlocked", "open", "shut", "negative", "unrouted", "unreadable"]
    triggers: list[str]
    notes: list[str]  # on how the model differs from the one that it was trained on


class AdapterWrapper:
    """Adapts each UNet call. It must have no `to`: ComfyUI would pass the dtype, even fp8."""

    def __init__(
        self,
        model: Any,
        original: UNetAdapter,
        strength: float,
        *,
        paths: dict[str, str],
        steering: SteerSettings | None,
        on_use: Callable[[Usage], None] | None,
    ) -> None:
        """Without `steering`, SBA Apply may still take its place."""
        self.is_steered, self.steering = steering is not None, steering or SteerSettings()
        self.original, self.adapter = original, by_block(original, self.steering)
        self.strength, self.on_use, self._paths = strength, on_use, paths
        self.lock = None if self.steering.force_open else original.lock
        self._names = list(self.adapter.state_dict())
        self._patcher = comfy.model_patcher.CoreModelPatcher(
            SBA(self.adapter), model.load_device, torch.device("cpu")
        )

    def models(self) -> list[Any]:
        """Return what ComfyUI is to load and unload with the model, and count the memory of."""
        return [self._patcher]

    def _steered(self, x: Tensor, t: Tensor, options: dict[str, Any]) -> tuple[float, Opens | None]:
        plan, uuids = options.get(_KEY) or _Plan({}, 999, 0), options.get("uuids", [None])
        strength = self.strength
        if self.steering.is_timed:
            progress = (plan.noisiest - float(t[0])) / (plan.noisiest - plan.cleanest)
            strength *= over_time(self.steering, progress)
        if not self.lock:
            return strength, None
        # A conditioning that another node has added since the plan follows the picture as a whole.
        anywhere = not plan.opened or any(self.lock in locks for locks in plan.opened.values())
        opened = [self.lock in plan.opened[u] if u in plan.opened else anywhere for u in uuids]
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


def _state(
    lock: Lock | None, positives: list[Prompt], negatives: list[Prompt], routed: bool
) -> Any:
    if not lock:
        return "unlocked"
    if None in positives or not positives:
        return "unreadable" if routed else "unrouted"
    if any(map(lock.opens, positives)):
        return "open"
    return "negative" if any(map(lock.opens, filter(None, negatives))) else "shut"


def _planned(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Plan a sampler's run, in the guider's own copies of the conditionings and options."""
    guider = executor.class_obj
    model, wrappers = guider.model_patcher, adapters_on(guider.model_patcher)
    locks, routed = [w.lock for w in wrappers if w.lock], bool(model.get_attachment(ROUTED))

    def read(name: str) -> dict[UUID, Prompt]:
        conds = guider.conds.get(name, ()) if locks else ()
        return {
            c["uuid"]: words_of(c["cross_attn"], c, routed) if "cross_attn" in c else None
            for c in conds
        }

    positives, negatives = read("positive"), list(read("negative").values())
    for second in read("middle").values():  # a dual guider's, which is part of every positive
        positives = {
            uuid: None if None in (own, second) else [*(own or ()), *(second or ())]
            for uuid, own in positives.items()
        }
    marked = any(ROUTED in cond for cond in guider.conds.get("positive", ()))
    for wrapper in wrappers:
        if wrapper.on_use:
            state = _state(wrapper.lock, list(positives.values()), negatives, routed=marked)
            triggers = split_triggers(wrapper.lock.triggers) if wrapper.lock else []
            notes = []
            if state not in ("shut", "negative"):
                if model not in _lineages:
                    _lineages[model] = lineage_of(model, [each.original for each in wrappers])
                notes = _lineages[model].differences(wrapper.original.metadata)
            wrapper.on_use(Usage(state, triggers, notes))

    noise = model.get_model_object("model_sampling")
    noisiest, cleanest = (float(noise.timestep(s)) for s in (noise.sigma_max, noise.sigma_min))
    plan = _Plan(assign_locks(guider.conds, positives, locks), noisiest, cleanest)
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
    on_use: Callable[[Usage], None] | None = None,
) -> Any:
    """Return an adapted clone. `on_use` is told what the adapter does in each sampler."""
    paths = linear_paths(model)
    adapter.check_compatible(view_of_unet(model.model.diffusion_model, paths))
    adapted = model.clone()
    if strength != 0:
        wrapper = AdapterWrapper(
            model, adapter, strength, paths=paths, steering=steering, on_use=on_use
        )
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


def without_adapter(model: Any, adapter: UNetAdapter, keep_steered: bool = False) -> Any:
    """Return a clone without this adapter. With `keep_steered`, SBA Apply's uses of it stay."""
    bare = model.clone()
    for wrapper in adapters_on(model):
        if wrapper.original is adapter and not (keep_steered and wrapper.is_steered):
            bare.get_wrappers(WrappersMP.DIFFUSION_MODEL, _KEY).remove(wrapper)
            bare.model_options["transformer_options"]["patches"][_KEY].remove(wrapper)
    return bare
