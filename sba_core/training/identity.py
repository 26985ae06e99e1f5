"""An encoder's identity, by its weights and settings and not by its name."""

from collections.abc import Mapping
from uuid import uuid4

import torch
from blake3 import blake3
from torch import Tensor, nn


def identity(*parts: object) -> str:
    """A digest of tensors and plain values, however nested.

    Anything else could hide a difference, so it makes the digest one that never matches again.
    """
    digest = blake3(max_threads=blake3.AUTO)

    def feed(part: object) -> None:
        if isinstance(part, Tensor) and type(part) in (Tensor, nn.Parameter) and not part.is_meta:
            feed((part.dtype, *part.shape))
            digest.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        elif isinstance(part, Mapping):
            feed(sorted(part.items(), key=lambda item: str(item[0])))
        elif isinstance(part, list | tuple):
            feed(len(part))
            for each in part:
                feed(each)
        elif isinstance(part, str | int | float | torch.dtype | None):
            digest.update(f"{part!a},".encode())
        else:
            digest.update(uuid4().bytes)

    feed(parts)
    return digest.hexdigest()
