"""Making a trigger's lock. This needs the text encoders alone, and no part of training."""

import re
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Protocol

import torch
from torch import Tensor

from ..adapter.lock import MAX_TOKENS, Lock
from ..data.cache import DiskCache, key_of
from ..model.backbone import Backbone, Text
from ..progress import Listener, Progress, ignore
from .lock_prompts import pairs

_LEARNED, _CHECKED, _MAY_LEAK = 96, 32, 1  # prompts
_SHRINKAGE = 0.1
_PADDING_STRIDE = 12  # of the padding's many like rows, one in so many is used
_PHASE = "Making the lock"


class Reader(Protocol):
    def tokens(self, caption: str) -> list[int]: ...
    def encode_text(self, caption: str) -> Text: ...


def discriminants(x: Tensor, members: Tensor) -> Tensor:
    """Return Fisher's discriminants, each 1 on its class's mean and 0 on the mean of all.

    x [rows, d], members [n, rows] -> [n, d + 1]
    """
    x, members = x.double(), members.double()
    mean, spread = x.mean(0), x.std(0).clamp(min=1e-6)
    z = (x - mean) / spread
    centres = members @ z / members.sum(1, keepdim=True)
    w = torch.linalg.solve(z.T.cov() + _SHRINKAGE * torch.eye(len(mean)), centres.T).T
    w = w / (w * centres).sum(1, keepdim=True) / spread
    return torch.cat([w, -w @ mean[:, None]], 1).float()


def _learn(reader: Reader, wanted: list[int], prompts: Sequence[str], listener: Listener) -> Tensor:
    rows, tokens = [], []
    for done, prompt in enumerate(prompts):
        listener(Progress(_PHASE, done, _LEARNED + _CHECKED))
        ids = torch.tensor([-1, *reader.tokens(prompt)[:75], *[-1] * 76][:77])  # its first chunk
        kept = (ids >= 0) | (ids.roll(1) >= 0) | (torch.arange(77) % _PADDING_STRIDE == 0)
        rows.append(reader.encode_text(prompt).context[:77].cpu()[kept])
        tokens.append(ids[kept])
    return discriminants(torch.cat(rows), torch.cat(tokens) == torch.tensor(wanted)[:, None])


@torch.no_grad()
def make_lock(reader: Reader, trigger: str, listener: Listener = ignore) -> Lock | None:
    """Make a lock, or None if it cannot tell new prompts with the trigger from those without."""
    # Punctuation is left out: it merges with a comma after it, and ComfyUI drops brackets.
    tokens, of_words = reader.tokens(trigger), reader.tokens(re.sub(r"[\W_]+", " ", trigger))
    places = [at for at, token in enumerate(tokens) if token in of_words][:MAX_TOKENS]
    if not places:
        return None
    gap = max((b - a - 1 for a, b in pairwise(places)), default=0)
    prompts = pairs(trigger)
    examples = [with_it for _, with_it in islice(prompts, _LEARNED)]
    probes = _learn(reader, [tokens[at] for at in places], examples, listener)
    lock, leaks, misses = Lock(probes, min(gap, MAX_TOKENS)), 0, 0
    for done, pair in enumerate(islice(prompts, _CHECKED), _LEARNED + 1):
        without, with_it = (bool(lock.opens(reader.encode_text(p).context[None])) for p in pair)
        if without:
            leaks += 1
        if not with_it:
            misses += 1
        listener(Progress(_PHASE, done, _LEARNED + _CHECKED))
    return lock if leaks <= _MAY_LEAK and not misses else None


def lock_text(backbone: Backbone, trigger: str, cache: DiskCache | None, listener: Listener) -> str:
    """Return the lock for metadata, or "" if none holds. Cached, so that CLIP need not load."""
    key = key_of("lock", backbone.clip_hash.cache_key(), trigger)
    if cache and (known := cache.get(key)) is not None:
        return known.decode()
    text = lock.as_text() if (lock := make_lock(backbone, trigger, listener)) else ""
    if cache:
        cache.put(key, text.encode())
    return text
