"""An SDXL UNet as the adapter sees it, whichever host built it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..settings import AdapterSettings

_ATTENTION = r"attn[12]\.to_(q|k|v|out\.0)|proj_in|proj_out"
_FFN = r"ff\.net\.(0\.proj|2)"
_RESNET = r"time_emb_proj"


class CallInputs(NamedTuple):
    """What one UNet call was given. The embeddings, when set, replace the UNet's own."""

    context: Tensor | None = None
    t_emb: Tensor | None = None
    c_emb: Tensor | None = None
    latents: Tensor | None = None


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


def select_layers(unet: UNetView, settings: AdapterSettings) -> list[str]:
    kinds = (
        [_ATTENTION] + [_FFN] * settings.inject_into_ffn + [_RESNET] * settings.inject_into_resnet
    )
    pattern = re.compile(rf"\.({'|'.join(kinds)})$")
    return sorted(filter(pattern.search, unet.linears))
