"""What SBA Loader, SBA Apply and SBA Train do alike: adapt a MODEL, and route a CLIP."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ..sba_core.adapter.stacked import UNetAdapter
from ..sba_core.settings import SteerSettings
from .host.prompts import ROUTED, remembering
from .host.sampling import with_adapter, without_adapter
from .page import usage

_first_node = WeakKeyDictionary[UNetAdapter, str]()  # to apply each adapter, by its signature


def apply(
    model: Any,
    clip: Any,
    adapter: UNetAdapter,
    strength: float = 1.0,
    steering: SteerSettings | None = None,
) -> tuple[Any, Any]:
    """Return the adapted MODEL, and a CLIP whose prompts the lock can read, if one is given.

    With `steering`, this takes the place of the same adapter as its loader has applied it.
    """
    if steering:
        model = without_adapter(model, adapter, keep_steered=True)
    on_use = partial(usage.report, _first_node.setdefault(adapter, usage.running_node()))
    model = with_adapter(model, adapter, strength, steering, on_use=on_use)
    if clip is None:
        return model, None
    model.set_attachments(ROUTED, True)
    return model, remembering(clip)
