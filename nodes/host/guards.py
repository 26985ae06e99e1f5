"""Refusing to save or merge the weights of a MODEL with an adapter, which they do not hold.

ComfyUI has no callback for either, so these methods are replaced on that MODEL and on its clones.
"""

import weakref
from functools import partial
from typing import Any, NoReturn

from ...sba_core.errors import SBAError


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise SBAError(
        "This model has an SBA, which is no part of its weights and would be lost here. Connect "
        "the model from before SBA Loader, and put SBA Loader after any merge. To bake the effect "
        "in, make a LoRA with SBA Export LoRA and use Load LoRA."
    )


def _unless_taken_out(
    model: weakref.ref[Any], method: str, filter_prefix: Any = None, **options: Any
) -> Any:
    """Refuse a call with a prefix, as in merging or LoRA extraction. ComfyUI's own name none."""
    return _refuse() if filter_prefix else getattr(type(model()), method)(model(), **options)


def guard_weights(_parent: Any, model: Any) -> None:
    model.state_dict_for_saving = _refuse
    for method in ("get_key_patches", "model_state_dict"):
        setattr(model, method, partial(_unless_taken_out, weakref.ref(model), method))
