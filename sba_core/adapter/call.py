"""The adapter's part in one UNet call."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import equation
from .stacked import CONTEXT, UNetAdapter


class _Projected(NamedTuple):
    x: Tensor
    hidden: tuple[Tensor, ...]  # one for each layer of the group


class AdapterCall:
    """Every layer's mixing for one batch of timesteps and prompts, worked out in advance.

    A group is a run of `adapter.by_shared_input`: layers that read the same tensor.
    """

    def __init__(
        self,
        adapter: UNetAdapter,
        z: Tensor,
        context: Tensor | None,
        strength: float,
        dtype: torch.dtype,
        opened: Tensor | None = None,
    ) -> None:
        """`opened` [b] is False for the samples that the adapter leaves exactly as they are."""
        self._groups, self._rank = adapter.by_shared_input, adapter.rank
        centred = z - adapter.gate_centre.to(z.device)
        M = equation.mixing(centred, adapter.gate_weight, adapter.gate_bias, adapter.basis_bank)
        if opened is not None:
            M = M * opened.to(M).view(1, -1, 1, 1)

        self._down: list[Tensor] = []  # by group: [b, layers * r, in]
        sizes = [len(run) for run in adapter.by_input]
        for M_run, lora_A in zip(M.split(sizes), adapter.lora_A, strict=True):
            width = lora_A.shape[-1]
            rows = [len(g) * self._rank for g in self._groups if g[0].in_features == width]
            self._down += equation.fold(M_run, lora_A, dtype).split(rows, dim=1)

        self._up: dict[str, Tensor] = {}  # by layer name: [out, r]
        for run, lora_B in zip(adapter.by_output, adapter.lora_B, strict=True):
            scaled = (lora_B if strength == 1 else lora_B * strength).to(z.device, dtype)
            self._up.update(zip((layer.name for layer in run), scaled.unbind(), strict=True))

        # The text is projected here, outside any checkpointed block, since every block reads it.
        self._projected = {
            index: self.project(context, index)
            for index, group in enumerate(self._groups)
            if context is not None and group[0].input_id == (context.shape[-1], CONTEXT)
        }
        self.unreached = set(self._up)

    def project(self, x: Tensor, group: int) -> _Projected:
        MA = self._down[group]
        return _Projected(x, equation.down(x.to(MA), MA).split(self._rank, dim=1))

    def __call__(self, group: int, position: int, x: Tensor, y: Tensor) -> Tensor:
        """Adapt the output `y` of one linear layer, whose input was `x`."""
        layers, MA = self._groups[group], self._down[group]
        layer = layers[position]
        self.unreached.discard(layer.name)
        if len(layers) == 1:
            return equation.up(y, equation.down(x, MA), self._up[layer.name])

        transient = layer.input_id[1] != CONTEXT
        if transient and position == 0:
            self._projected[group] = self.project(x, group)
        shared = self._projected.get(group)
        if transient and position == len(layers) - 1:
            self._projected.pop(group, None)

        if shared is not None and shared.x is x:
            hidden = shared.hidden[position]
        else:  # an attention patch gave this layer an input of its own
            hidden = equation.down(x, MA.narrow(1, position * self._rank, self._rank))
        return equation.up(y, hidden, self._up[layer.name])
