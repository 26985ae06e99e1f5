"""The trigger lock: an adapter acts on a prompt only if the trigger's tokens are in it, in order.

It reads the text's tokens one by one. The pooled vector, which the gates read, blurs a single word
too much to be trusted with this.
"""

import json
from base64 import urlsafe_b64decode, urlsafe_b64encode
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import SBAError

KEY = "sba_lock"  # in an adapter's metadata
MAX_TOKENS = 16
THRESHOLD = 0.5


@dataclass(frozen=True, eq=False)
class Lock:
    probes: Tensor  # [n, width + 1]: each scores about 1 on its token, and about 0 on any other
    gap: int  # how many other tokens, such as punctuation, may stand between two of the n

    def to(self, device: torch.device) -> "Lock":
        """Copy it to the device, ahead of a CUDA graph, which cannot hold a copy from the CPU."""
        return Lock(self.probes.to(device), self.gap)

    def score(self, context: Tensor) -> Tensor:
        """context [b, tokens, width] -> [b]: the weakest token's score in the best match."""
        if context.shape[-1] + 1 != self.probes.shape[1]:
            raise SBAError("This adapter's lock was made for another model's text encoders.")
        probes = self.probes.to(context.device)
        with torch.autocast(context.device.type, enabled=False):
            found = F.linear(context.float(), probes[:, :-1], probes[:, -1])
        # An empty negative prompt is often all zeros, which no probe has seen.
        match, *later = (found * context.ne(0).any(-1, keepdim=True)).unbind(-1)
        for scores in later:
            before = F.pad(match, (self.gap + 1, -1), value=-torch.inf)
            match = torch.minimum(scores, before.unfold(1, self.gap + 1, 1).amax(-1))
        return match.amax(1)

    def opens(self, context: Tensor) -> Tensor:
        return self.score(context) > THRESHOLD

    def as_text(self) -> str:
        """Serialise it without slashes, or a bundle might take it for a path and remove it."""
        rows = [urlsafe_b64encode(row.numpy().astype("<f4")).decode() for row in self.probes]
        return json.dumps({"probes": rows, "gap": self.gap})

    @classmethod
    def from_text(cls, text: str) -> "Lock":
        try:
            rows, gap = (parts := json.loads(text))["probes"], parts["gap"]
            if len(rows) > MAX_TOKENS or type(gap) is not int or not 0 <= gap <= MAX_TOKENS:
                raise ValueError
            probes = np.stack([np.frombuffer(urlsafe_b64decode(row), "<f4") for row in rows])
            if not np.isfinite(probes).all():
                raise ValueError
        except (ValueError, KeyError, TypeError, RecursionError):
            raise SBAError(f"is damaged: its {KEY} metadata cannot be read.") from None
        return cls(torch.from_numpy(probes), gap)
