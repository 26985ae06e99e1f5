"""ComfyUI's bypass LoRAs, which replace layers' `forward` instead of patching their weights."""

import copy
import inspect
from typing import Any

import torch
from comfy.weight_adapter import BypassInjectionManager


def _manager_of(injection: Any) -> Any:
    """Return the manager behind an injection, which only its closure holds. None for any other."""
    if not inspect.isfunction(injection.inject):
        return None
    owner = inspect.getclosurevars(injection.inject).nonlocals.get("self")
    return owner if isinstance(owner, BypassInjectionManager) else None


def _contents(manager: Any) -> dict[str, Any]:
    """Return each LoRA's strength and weights, in the format that injecting casts them to."""
    contents, dtypes = {}, {hook.adapter: hook.module.weight.dtype for hook in manager.hooks}
    for key, (adapter, strength) in manager.adapters.items():
        dtype = dtypes.get(adapter, torch.float32)
        weights = [
            w.data.to(dtype) if isinstance(w, torch.Tensor) and dtype.itemsize > 1 else w
            for w in getattr(adapter, "weights", [adapter])
        ]
        contents[key] = adapter.name, strength, weights
    return contents


def injected(patcher: Any) -> list[Any]:
    """Return what a patcher injects, for hashing. What is no bypass LoRA stays an opaque object."""
    injections = [each for group in patcher.injections.values() for each in group]
    return [_contents(m) if (m := _manager_of(each)) else each for each in injections]


def bypass_adapters(patcher: Any) -> list[Any]:
    """Return each layer of a patcher's bypass LoRAs."""
    injections = (each for group in patcher.injections.values() for each in group)
    managers = filter(None, map(_manager_of, injections))
    return [adapter for manager in managers for adapter, _ in manager.adapters.values()]


def rebind(patcher: Any) -> None:
    """Give a clone bypass LoRAs of its own, on its own layers, which may be copies."""
    for key, injections in list(patcher.injections.items()):
        rebound = []
        for injection in injections:
            if old := _manager_of(injection):
                new = BypassInjectionManager()
                for layer, (adapter, strength) in old.adapters.items():
                    new.add_adapter(layer, copy.copy(adapter), strength)
                rebound += new.create_injections(patcher.model)
            else:
                rebound.append(injection)
        patcher.injections[key] = rebound


@torch.inference_mode(False)
def make_differentiable(patcher: Any) -> None:
    """Copy the injected LoRAs' weights, as backward refuses those made in inference mode."""
    for adapter in bypass_adapters(patcher):
        if hasattr(adapter, "weights"):
            weights = (
                w.data.clone() if isinstance(w, torch.Tensor) else w for w in adapter.weights
            )
            adapter.weights = tuple(weights)
