"""A whole UNet's adapter, with its layers' tensors stacked by shape."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import SBAError
from ..optim.adalite import StackedParameter
from ..settings import AdapterSettings
from .layer import initial_tensors
from .lock import Lock, lock_of
from .unet import UNetView, select_layers

LayerTensors = Mapping[str, Mapping[str, Tensor]]  # layer name -> tensor name -> tensor

CONTEXT = "context"


@dataclass(frozen=True)
class Layer:
    name: str
    in_features: int
    out_features: int

    @property
    def input_id(self) -> tuple[int, str]:
        """Name the tensor that it reads. Layers that read the same share one down-projection."""
        parent, _, leaf = self.name.rpartition(".")
        if parent.endswith("attn2") and leaf in ("to_k", "to_v"):
            return self.in_features, CONTEXT
        if parent.endswith("attn1") and leaf in ("to_q", "to_k", "to_v"):
            return self.in_features, parent
        return self.in_features, self.name


def _stack(tensors: Iterable[Tensor]) -> StackedParameter:
    return StackedParameter(torch.stack([t.detach() for t in tensors]).float())


class UNetAdapter(nn.Module):
    """Nine or so fp32 parameters that hold every layer. It is no part of the UNet it adapts.

    `lora_A[i]` holds the layers of `by_input[i]`, and `lora_B[i]` those of `by_output[i]`.
    The bank and the gates hold all of `layers`, in order.
    """

    gate_centre: Tensor

    def __init__(self, tensors: LayerTensors, metadata: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self.metadata = dict(metadata or {})
        self.layers = sorted(
            (Layer(name, t["lora_A"].shape[1], len(t["lora_B"])) for name, t in tensors.items()),
            # to_q leads its group, as it does in the UNet.
            key=lambda layer: (layer.input_id, not layer.name.endswith("to_q"), layer.name),
        )
        self.by_input = [list(run) for _, run in groupby(self.layers, lambda x: x.in_features)]
        by_width = sorted(self.layers, key=lambda x: x.out_features)
        self.by_output = [list(run) for _, run in groupby(by_width, lambda x: x.out_features)]
        self.by_shared_input = [list(run) for _, run in groupby(self.layers, lambda x: x.input_id)]

        def stacked(name: str, layers: list[Layer]) -> StackedParameter:
            return _stack(tensors[layer.name][name] for layer in layers)

        # ComfyUI runs nodes in inference mode, whose tensors can never be trained.
        with torch.inference_mode(False):
            self.lora_A = nn.ParameterList(stacked("lora_A", run) for run in self.by_input)
            self.lora_B = nn.ParameterList(stacked("lora_B", run) for run in self.by_output)
            self.basis_bank = stacked("basis_bank", self.layers)
            self.gate_weight = stacked("gate.weight", self.layers)
            self.gate_bias = stacked("gate.bias", self.layers)
            self.register_buffer("gate_centre", torch.zeros_like(self.gate_weight[0, 0]))

    @classmethod
    def create(
        cls, unet: UNetView, settings: AdapterSettings, seed: int | None = None
    ) -> "UNetAdapter":
        """Make a new adapter, which changes nothing until it is trained."""
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        initial = partial(
            initial_tensors,
            gate_features=unet.t_dim + unet.c_dim,
            rank=settings.rank,
            num_bases=settings.num_bases,
            generator=generator,
        )
        linears = {name: unet.linears[name] for name in select_layers(unet, settings)}
        return cls({name: initial(m.in_features, m.out_features) for name, m in linears.items()})

    @property
    def rank(self) -> int:
        return self.basis_bank.shape[-1]

    @property
    def bases(self) -> int:
        return self.basis_bank.shape[1]

    @property
    def factors(self) -> list[Tensor]:
        """The parameters that train at `lr`."""
        return [*self.lora_A, *self.lora_B, self.basis_bank]

    @property
    def gates(self) -> list[Tensor]:
        """The parameters that train at `lr_gate`."""
        return [self.gate_weight, self.gate_bias]

    @property
    def lock(self) -> Lock | None:
        return lock_of(self.metadata)

    def acts_on(self, prompt: str) -> bool:
        """Whether it has no lock, or one that this positive prompt opens."""
        return not (lock := self.lock) or lock.opens([prompt])

    @torch.no_grad()
    def layer_tensors(self) -> dict[str, dict[str, Tensor]]:
        """Return each layer's five tensors on the CPU, with the gates' centring in their bias."""
        gate_weight = self.gate_weight.cpu()
        bias = self.gate_bias.cpu() - gate_weight @ self.gate_centre.cpu()
        stacks = [
            *(("lora_A", run, p) for run, p in zip(self.by_input, self.lora_A, strict=True)),
            *(("lora_B", run, p) for run, p in zip(self.by_output, self.lora_B, strict=True)),
            ("basis_bank", self.layers, self.basis_bank),
            ("gate.weight", self.layers, gate_weight),
            ("gate.bias", self.layers, bias),
        ]
        tensors: dict[str, dict[str, Tensor]] = {layer.name: {} for layer in self.layers}
        for name, layers, stack in stacks:
            for layer, tensor in zip(layers, stack.detach().cpu(), strict=True):
                tensors[layer.name][name] = tensor
        return tensors

    def copy(self) -> "UNetAdapter":
        return UNetAdapter(self.layer_tensors(), self.metadata)

    def with_tensors(self, tensors: Mapping[str, Any]) -> "UNetAdapter":
        """Return an adapter of the same layers that reads this state dict's tensors, uncopied."""
        twin = copy.copy(self)
        twin._parameters = {name: tensors[name] for name in self._parameters}
        twin._buffers = {name: tensors[name] for name in self._buffers}
        twin._modules = {
            name: nn.ParameterList(tensors[key] for key, _ in stacks.named_parameters(name))
            for name, stacks in self.named_children()
        }
        return twin

    def is_new(self) -> bool:
        """Whether it changes nothing yet."""
        return not any(lora_B.any() for lora_B in self.lora_B)

    def is_finite(self) -> bool:
        return all(p.isfinite().all() for p in self.parameters())

    @torch.no_grad()
    def centre_gates(self, mean: Tensor) -> None:
        """Measure the gates' input from `mean`, without changing what the adapter computes.

        The embeddings share a large constant part. Uncentred, every weight of a gate pushes
        the same way on it, and the softmax saturates within a few steps.
        """
        shift = mean.to(self.gate_centre) - self.gate_centre
        self.gate_bias.add_((self.gate_weight * shift).sum(-1))  # a matmul would obey autocast
        self.gate_centre += shift

    def check_compatible(self, unet: UNetView) -> None:
        if problem := self._mismatch(unet):
            base = self.metadata.get("sba_base_model")
            raise SBAError(
                f"This adapter was made for another model{f' ({base})' if base else ''}: "
                f"{problem}. Use it with the kind of model that it was trained on."
            )

    def _mismatch(self, unet: UNetView) -> str | None:
        for layer in self.layers:
            linear = unet.linears.get(layer.name)
            if linear is None:
                return f"this model has no layer {layer.name}"
            ours = layer.out_features, layer.in_features
            theirs = linear.out_features, linear.in_features
            if ours != theirs:
                return f"its {layer.name} has the shape {ours}, and this model's has {theirs}"
        if len(self.gate_centre) != unet.t_dim + unet.c_dim:
            return (
                f"its gates read {len(self.gate_centre)} values, "
                f"and this model gives {unet.t_dim + unet.c_dim}"
            )
        return None
