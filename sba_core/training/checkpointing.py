"""Gradient checkpointing for either host's blocks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


@contextmanager
def checkpointed(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Within the `with`, each block keeps only its inputs, and runs again in backward."""
    patched_before = [vars(block).get("forward") for block in blocks]
    try:
        for block in blocks:
            # Reentrant mode gives no gradient to a block whose own inputs need none.
            block.forward = partial(
                checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False
            )
        yield
    finally:
        for block, forward in zip(blocks, patched_before, strict=True):
            vars(block).pop("forward", None)
            if forward is not None:
                block.forward = forward
