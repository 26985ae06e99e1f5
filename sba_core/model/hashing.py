"""What a model is, by its weights and settings and not by its name.

Weights are read through `.data`. One that was made in inference mode and then moved outside it, as
by ComfyUI's Unload Models, refuses `detach` and every view.
"""

from collections.abc import Mapping
from typing import NamedTuple
from uuid import uuid4

import torch
from blake3 import blake3
from torch import Tensor, nn

from ..adapter.unet import UNetView

_SAMPLED = 4096  # weights of a layer


class WeightHash(NamedTuple):
    digest: str
    complete: bool  # false if it holds something that could hide a difference

    def cache_key(self) -> str:
        return self.digest if self.complete else uuid4().hex


def fingerprint(unet: UNetView) -> str:
    """Hash some weights' signs, which are the same in both hosts and in every number format."""
    layers = {name: layer for name, layer in unet.linears.items() if ".attentions." in name}
    weights = {name: layer.get_parameter("weight").data for name, layer in layers.items()}
    signs = {name: w.flatten()[:_SAMPLED].float().signbit() for name, w in weights.items()}
    return hash_weights(signs).digest[:16]


def hash_weights(*parts: object) -> WeightHash:
    """Hash tensors and plain values, however nested. Of anything else it sees only the type."""
    unseen = []
    digest = blake3(max_threads=blake3.AUTO)

    def feed(part: object) -> None:
        if isinstance(part, Tensor) and type(part) in (Tensor, nn.Parameter) and not part.is_meta:
            feed((part.dtype, *part.shape))
            digest.update(part.data.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        elif isinstance(part, Mapping):
            feed(sorted(part.items(), key=lambda item: str(item[0])))
        elif isinstance(part, list | tuple):
            feed(len(part))
            for each in part:
                feed(each)
        elif isinstance(part, str | int | float | torch.dtype | None):
            digest.update(f"{part!a},".encode())
        else:
            unseen.append(part)
            feed(type(part).__name__)

    feed(parts)
    return WeightHash(digest.hexdigest(), not unseen)
