"""The optimisation loop that both of the miniature's stages share."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn


def as_batch(pictures: Sequence[Image.Image]) -> Tensor:
    """Pictures as [n, 3, h, w] in [-1, 1]."""
    return torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2) / 127.5 - 1


def fit(model: nn.Module, loss_at: Callable[[int], Tensor], steps: int, lr: float) -> None:
    """Muon on the hidden matrices and convolutions, Adam on the rest, decaying to zero."""
    hidden = [
        layer.weight
        for layer in model.modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and min(layer.weight.shape[:2]) >= 32
    ]
    rest = [p for p in model.parameters() if all(p is not weight for weight in hidden)]

    def as_matrix(tensor: Tensor) -> Tensor:
        return tensor.movedim(1, -1).flatten(1)  # a view of a channels-last kernel

    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    matrices = [as_matrix(weight.detach()) for weight in hidden]
    optimizers = [
        torch.optim.Muon(matrices, lr, weight_decay=0.0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(rest, lr, betas=(0.9, 0.99), fused=True),
    ]
    started, average = time.monotonic(), 0.0
    for step in range(steps):
        loss = loss_at(step)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for matrix, weight in zip(matrices, hidden, strict=True):
            matrix.grad = None if weight.grad is None else as_matrix(weight.grad)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 50, 1 - step / steps)
            optimizer.step()
        model.zero_grad()
        average += loss.item() / 100
        if step % 100 == 99:
            print(f"{step + 1}/{steps} loss {average:.4f} {time.monotonic() - started:.0f} s")
            average = 0.0
    model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
