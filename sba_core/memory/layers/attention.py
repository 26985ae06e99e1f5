"""Attention in bf16 on a CPU, where torch's own runs at a quarter of the speed of its matmuls.

Scores are worked out a tile at a time, in buffers that stay in the cache, and again in backward.
Tensors are [batch, heads, tokens, width].
"""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The node pack's copy of this module may share a process with the library's, and registering a
# name again frees the first operator while it is still in use.
_NAMESPACE = f"sba_{zlib.crc32(__name__.encode()):x}"
_TILE = 2**21  # scores
_FEW_KEYS = 256  # up to which a softmax is faster down columns than along short rows


@dataclass(frozen=True)
class _Tile:
    """Some queries of some heads. `axis` is that of the keys in its two buffers."""

    in_k: tuple[int, slice]
    in_q: tuple[int, slice, slice]
    axis: int
    buffers: Tensor

    def _rows(self, scores: Tensor) -> Tensor:
        return scores if self.axis == 2 else scores.mT

    def _products(self, q: Tensor, k: Tensor, scale: float) -> Tensor:
        queries, keys = q[self.in_q], k[self.in_k]
        left, right = (queries, keys) if self.axis == 2 else (keys, queries)
        return self.buffers[1].baddbmm_(left, right.mT, beta=0, alpha=scale)

    def probabilities(self, q: Tensor, k: Tensor, scale: float) -> Tensor:
        """Return the attention probabilities, [heads, queries, keys]."""
        scores = self._products(q, k, scale)
        return self._rows(torch.softmax(scores, self.axis, out=self.buffers[0]))

    def score_gradients(self, g: Tensor, v: Tensor, scale: float) -> Tensor:
        """Return the scores' gradients, of the same shape. Call `probabilities` first."""
        p, dp = self.buffers[0], self._products(g, v, scale)
        return self._rows(torch._softmax_backward_data(dp, p, self.axis, p.dtype, grad_input=dp))


def _tiles(q: Tensor, k: Tensor) -> Iterator[_Tile]:
    (samples, heads, queries, _), keys = q.shape, k.shape[2]
    rows = min(queries, max(1, _TILE // keys))
    group = min(heads, max(1, _TILE // (rows * keys)))
    memory, axis = q.new_empty(2 * group * rows * keys), 1 if keys <= _FEW_KEYS else 2
    for b, h, r in product(range(samples), range(0, heads, group), range(0, queries, rows)):
        in_k, in_q = (b, slice(h, h + group)), (b, slice(h, h + group), slice(r, r + rows))
        shape = [min(group, heads - h), min(rows, queries - r)]
        shape.insert(axis, keys)
        yield _Tile(in_k, in_q, axis, memory[: 2 * math.prod(shape)].view(2, *shape))


@torch.library.custom_op(f"{_NAMESPACE}::attention", mutates_args=())
def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = torch.empty_like(q)  # with q's strides, so that joining the heads copies nothing
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    for tile in _tiles(q, k):
        out[tile.in_q] = torch.bmm(tile.probabilities(q, k, q.shape[3] ** -0.5), v[tile.in_k])
    return out


@torch.library.custom_op(f"{_NAMESPACE}::attention_backward", mutates_args=())
def _gradients(g: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    g, q, k, v = (t.contiguous() for t in (g, q, k, v))
    scale = q.shape[3] ** -0.5
    for tile in _tiles(q, k):
        p, ds = tile.probabilities(q, k, scale), tile.score_gradients(g, v, scale)
        dq[tile.in_q] = torch.bmm(ds, k[tile.in_k])
        add = Tensor.add_ if tile.in_q[2].start else Tensor.copy_
        add(dk[tile.in_k], torch.bmm(ds.mT, q[tile.in_q]))
        add(dv[tile.in_k], torch.bmm(p.mT, g[tile.in_q]))
    return dq, dk, dv


attention.register_fake(lambda q, k, v: torch.empty_like(q))
_gradients.register_fake(lambda g, *qkv: tuple(map(torch.empty_like, qkv)))
attention.register_autograd(
    lambda ctx, g: _gradients(g, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class _Tiled(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3:
            unmasked = options.get("attn_mask") is None and not any(options.values())
            if unmasked and all(t.dtype == torch.bfloat16 and t.ndim == 4 for t in args):
                return attention(*args)
        return func(*args, **options)


def tiled_on_cpu(forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run either host's attention layer, with plain attention in it replaced."""
    narrow = x.dtype == torch.bfloat16 or torch.is_autocast_enabled("cpu")
    if not (x.is_cpu and narrow and torch.is_grad_enabled()):
        return forward(x, *args, **kwargs)
    with _Tiled():
        return forward(x, *args, **kwargs)
