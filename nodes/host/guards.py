"""Refusing to save or merge the weights of a MODEL with an adapter, which they do not hold.

ComfyUI has no callback for either, so these methods are replaced on that MODEL and on its clones.
"""

import weakref
from functools import partial
from typing import Any, NoReturn

from ...sba_core.errors import SBAError


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise SBAError(
        "This model has an SBA, which is no part of its weights and would be lost or stay "
        "unmerged here. Connect the model from before SBA Loader, and put SBA Loader after any "
        "merge. To bake the effect in, make a LoRA with SBA Export LoRA and use Load LoRA."
    )


def _unless_taken_out(
    model: weakref.ref[Any], method: str, filter_prefix: Any = None, **options: Any
) -> Any:
    """Refuse a call with a prefix, as in merging or LoRA extraction. ComfyUI's own name none."""
    return _refuse() if filter_prefix else getattr(type(model()), method)(model(), **options)


def _unless_scaled(
    model: weakref.ref[Any], patches: Any, strength_patch: float = 1.0, strength_model: float = 1.0
) -> Any:
    """Refuse a merge that weakens the model's own weights, as the adapter would stay whole."""
    if strength_model != 1:
        _refuse()
    patcher: Any = model()
    return type(patcher).add_patches(patcher, patches, strength_patch, strength_model)


def guard_weights(_parent: Any, model: Any) -> None:
    model.add_patches = partial(_unless_scaled, weakref.ref(model))
    model.state_dict_for_saving = _refuse
    for method in ("get_key_patches", "model_state_dict"):
        setattr(model, method, partial(_unless_taken_out, weakref.ref(model), method))
