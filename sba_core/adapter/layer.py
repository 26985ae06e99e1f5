"""One layer's adapter, for use in a model of your own."""

import torch
from torch import Tensor, nn

from . import equation

TENSOR_NAMES = ("lora_A", "lora_B", "basis_bank", "gate.weight", "gate.bias")


def initial_tensors(
    in_features: int,
    out_features: int,
    gate_features: int,
    rank: int,
    num_bases: int,
    generator: torch.Generator | None = None,
) -> dict[str, Tensor]:
    """Return a layer's five untrained tensors. `lora_B` is zero, so the layer is unchanged."""
    lora_A = nn.init.kaiming_uniform_(torch.empty(rank, in_features), 5**0.5, generator=generator)
    bank = torch.linalg.qr(torch.randn(num_bases, rank, rank, generator=generator)).Q.contiguous()
    bank[0] = torch.eye(rank)
    return {
        "lora_A": lora_A,
        "lora_B": torch.zeros(out_features, rank),
        "basis_bank": bank,
        "gate.weight": torch.zeros(num_bases, gate_features),
        "gate.bias": torch.zeros(num_bases),
    }


class SpectralBasisAdapter(nn.Module):
    """`lora_B @ SiLU(M(t_emb, c_emb) @ lora_A @ x)`. Its state dict is one layer of the file."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        rank: int = 16,
        num_bases: int = 4,
        t_dim: int = 1280,
        c_dim: int = 1280,
    ) -> None:
        super().__init__()
        gate_features = t_dim + c_dim
        start = initial_tensors(in_features, out_features, gate_features, rank, num_bases=num_bases)
        self.lora_A = nn.Parameter(start["lora_A"])
        self.lora_B = nn.Parameter(start["lora_B"])
        self.basis_bank = nn.Parameter(start["basis_bank"])
        self.gate = nn.Linear(t_dim + c_dim, num_bases)
        self.load_state_dict(start)

    def forward(self, x: Tensor, t_emb: Tensor, c_emb: Tensor) -> Tensor:
        z = torch.cat([t_emb, c_emb], -1)
        M = equation.mixing(z, self.gate.weight[None], self.gate.bias[None], self.basis_bank[None])
        hidden = equation.down(x, equation.fold(M, self.lora_A[None], x.dtype))
        nothing = hidden.new_zeros(*x.shape[:-1], len(self.lora_B))
        return equation.up(nothing, hidden, self.lora_B.to(hidden.dtype))


class LinearWithSBA(nn.Module):
    """A frozen linear layer plus its adapters. `weight` and `bias` keep their keys."""

    def __init__(self, linear: nn.Linear, *adapters: SpectralBasisAdapter) -> None:
        super().__init__()
        linear.requires_grad_(False)
        self.weight, self.bias = linear.weight, linear.bias
        self.sba = nn.ModuleList(adapters)

    def forward(self, x: Tensor, t_emb: Tensor, c_emb: Tensor) -> Tensor:
        y = nn.functional.linear(x, self.weight, self.bias)
        for adapter in self.sba:
            y = y + adapter(x, t_emb, c_emb)
        return y
