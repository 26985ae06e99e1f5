"""An SDXL UNet as the adapter sees it, whichever host built it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..settings import AdapterSettings

_ATTENTION = r"attn[12]\.to_(q|k|v|out\.0)|proj_in|proj_out"
_OPTIONAL = {"inject_into_ffn": r"ff\.net\.(0\.proj|2)", "inject_into_resnet": r"time_emb_proj"}


class CallInputs(NamedTuple):
    """What one UNet call was given. The embeddings, when set, replace the UNet's own."""

    context: Tensor | None = None
    t_emb: Tensor | None = None
    c_emb: Tensor | None = None
    timestep: Any = None


@dataclass(frozen=True)
class UNetView:
    module: nn.Module
    linears: Mapping[str, Any]  # by diffusers name; each has in_features and out_features
    blocks: Sequence[nn.Module]  # the transformer and ResNet blocks, which can be checkpointed
    time_mlp: nn.Module  # its output is t_emb
    text_mlp: nn.Module  # its input starts with c_emb
    t_dim: int
    c_dim: int
    read_call: Callable[..., CallInputs]  # takes the UNet's own arguments


def _matching(kinds: Iterable[str], names: Iterable[str]) -> list[str]:
    return sorted(filter(re.compile(rf"\.({'|'.join(kinds)})$").search, names))


def select_layers(unet: UNetView, settings: AdapterSettings) -> list[str]:
    chosen = [kind for setting, kind in _OPTIONAL.items() if getattr(settings, setting)]
    return _matching([_ATTENTION, *chosen], unet.linears)


def optional_layers_in(names: Sequence[str]) -> dict[str, bool]:
    """Return the settings that selected these layers."""
    return {setting: bool(_matching([kind], names)) for setting, kind in _OPTIONAL.items()}
