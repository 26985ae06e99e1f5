"""Spectral Basis Adapters for SDXL, and the Adalite optimizer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .adapter.file import load_adapter as load_adapter
    from .adapter.file import save_adapter as save_adapter
    from .adapter.layer import LinearWithSBA as LinearWithSBA
    from .adapter.layer import SpectralBasisAdapter as SpectralBasisAdapter
    from .adapter.stacked import UNetAdapter as UNetAdapter
    from .diffusers.api import apply_adapter as apply_adapter
    from .diffusers.api import configure_sba_optimizer as configure_sba_optimizer
    from .diffusers.api import inject_sba_into_diffusers_unet as inject_sba_into_diffusers_unet
    from .diffusers.api import remove_sba_from_diffusers_unet as remove_sba_from_diffusers_unet
    from .errors import SBAError as SBAError
    from .optim.adalite import Adalite as Adalite
    from .training.outputs import TrainResult as TrainResult
    from .training.train import train as train

# Imported on first use, so that `sba --help` does not wait for torch.
_HOMES = {
    "Adalite": ".optim.adalite",
    "LinearWithSBA": ".adapter.layer",
    "SBAError": ".errors",
    "SpectralBasisAdapter": ".adapter.layer",
    "TrainResult": ".training.outputs",
    "UNetAdapter": ".adapter.stacked",
    "apply_adapter": ".diffusers.api",
    "configure_sba_optimizer": ".diffusers.api",
    "inject_sba_into_diffusers_unet": ".diffusers.api",
    "load_adapter": ".adapter.file",
    "remove_sba_from_diffusers_unet": ".diffusers.api",
    "save_adapter": ".adapter.file",
    "train": ".training.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
