"""The SBA equation, for many layers at once.

    M = sum_i softmax(gate(z))_i * basis_bank[i]
    y = W x + lora_B @ SiLU(M @ lora_A @ x)

Shapes: b samples, n layers, k bases, r rank, d gate input.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import SBAError


def gate(z: Tensor, gate_weight: Tensor, gate_bias: Tensor) -> Tensor:
    """z [b, d], gate [n, k, d] and [n, k] -> each basis's share [n, b, k], at least fp32."""
    dtype = torch.promote_types(gate_weight.dtype, torch.float32)
    z, weight, bias = (t.to(z.device, dtype) for t in (z, gate_weight, gate_bias))
    with torch.autocast(z.device.type, enabled=False):
        logits = F.linear(z, weight.flatten(0, 1), bias.flatten()).unflatten(1, bias.shape)
        return logits.softmax(-1).transpose(0, 1)


def mixing(z: Tensor, gate_weight: Tensor, gate_bias: Tensor, basis_bank: Tensor) -> Tensor:
    """bank [n, k, r, r] -> M [n, b, r, r]."""
    alpha = gate(z, gate_weight, gate_bias)
    with torch.autocast(z.device.type, enabled=False):
        return torch.bmm(alpha, basis_bank.to(alpha).flatten(2)).unflatten(2, basis_bank.shape[2:])


def fold(M: Tensor, lora_A: Tensor, dtype: torch.dtype) -> Tensor:
    """M [n, b, r, r], lora_A [n, r, in] -> each sample's down-projections M A, [b, n * r, in]."""
    with torch.autocast(M.device.type, enabled=False):
        MA = torch.bmm(M.flatten(1, 2), lora_A.to(M)).unflatten(1, M.shape[1:3])
    return MA.transpose(0, 1).to(dtype, memory_format=torch.contiguous_format).flatten(1, 2)


def down(x: Tensor, MA: Tensor) -> Tensor:
    """x [b, ..., in], MA [b, m, in] -> SiLU(M A x), one row per token: [tokens, m].

    A batch that a patch has cut into tiles works too, as each sample's tiles are adjacent.
    """
    samples = MA.shape[0]
    if x.shape[0] % samples:
        raise SBAError(
            f"A layer got {x.shape[0]} samples, but the timestep and prompt are for {samples}. "
            "Remove the model patch that changes the batch."
        )
    if samples == 1:  # bmm's backward transposes x, which on a CPU is several times slower
        return F.silu(x.reshape(-1, x.shape[-1]) @ MA.squeeze(0).T)
    return F.silu(torch.bmm(x.reshape(samples, -1, x.shape[-1]), MA.mT)).flatten(0, 1)


def up(y: Tensor, hidden: Tensor, lora_B: Tensor) -> Tensor:
    """y [..., out], hidden [tokens, r], lora_B [out, r] -> y + lora_B @ hidden. May overwrite y."""
    rows = y.reshape(-1, y.shape[-1])
    # Autograd answers an in-place write to a view with more copies than the write saves.
    add = rows.addmm if torch.is_grad_enabled() else rows.addmm_
    return add(hidden, lora_B.mT).view(y.shape)
