"""Evening out a gradient's singular values."""

import torch
from torch import Tensor


def whitened(g: Tensor) -> Tensor:
    """Even out the singular values of [n, rows, columns] by Muon's Newton-Schulz steps.

    A low-rank factor's gradient lies mostly along one or two directions, and the rest of its rank
    would hardly learn. The norm is kept, or a batch of one would lose its loss's weight.
    """

    def trace(x: Tensor) -> Tensor:
        return x.diagonal(dim1=1, dim2=2).sum(1).clamp_(min=1e-36)[:, None, None]

    tall = g.shape[1] > g.shape[2]
    with torch.autocast(g.device.type, enabled=False):
        # The steps run on the small Gram matrix, and their product W meets the gradient once.
        gram = g.mT @ g if tall else g @ g.mT
        gram /= trace(gram)
        W = eye = torch.eye(gram.shape[1], dtype=g.dtype, device=g.device)
        for _ in range(4):
            P = gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315).add_(eye, alpha=3.4445)
            W, gram = P @ W, P @ gram @ P
        W *= trace(gram).rsqrt_()
        return g @ W if tall else W @ g
