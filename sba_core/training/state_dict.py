"""Building and checking a Trainer's state dict, which is flat so that safetensors can hold it.

A state's checksum finds damage, but not a forgery, so its contents are checked before use.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..errors import SBAError

StateDict = dict[str, Tensor]


class InvalidStateError(SBAError):
    """The tensors are not a state of this run."""


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> StateDict:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def unprefixed(prefix: str, tensors: Mapping[str, Tensor]) -> StateDict:
    """Return the tensors whose names start with `prefix.`, without it."""
    start = len(prefix) + 1
    return {name[start:]: t for name, t in tensors.items() if name.startswith(f"{prefix}.")}


def on_cpu(tensors: Mapping[str, Tensor]) -> StateDict:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _require(condition: object) -> None:
    if not condition:
        raise InvalidStateError("This is not a state of this run.")


def check_like(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Raise unless both have the same names and shapes."""
    _require(found.keys() == expected.keys())
    _require(all(found[name].shape == tensor.shape for name, tensor in expected.items()))


def validate_history(state: Mapping[str, Tensor], steps: int) -> None:
    """Raise unless all values are finite, and the counts and losses suit a run of `steps`."""
    _require({"trainer.attempts", "trainer.losses", "validation"} <= state.keys())
    _require(all(tensor.isfinite().all() for tensor in state.values()))
    attempts, losses = state["trainer.attempts"], state["trainer.losses"]
    _require(attempts.ndim == 0 and 0 <= attempts <= 2 * steps + 1000)  # each one is replayed
    _require(losses.ndim == 1 and len(losses) <= steps and state["validation"].shape[1:] == (2,))
    validated = state["validation"][:, 0]
    _require(((validated >= 0) & (validated <= len(losses))).all())
    _require(0 in validated or not len(losses))


def flatten_optimizer_state(optimizer: Optimizer) -> StateDict:
    """Return its state as tensors named `<parameter's index>.<key>`."""
    return {
        f"{index}.{key}": torch.as_tensor(value)
        for index, values in optimizer.state_dict()["state"].items()
        for key, value in values.items()
    }


def unflatten_optimizer_state(saved: StateDict, like: Optimizer) -> dict[int, dict[str, Any]]:
    """Undo `flatten_optimizer_state`, for an optimizer that has taken a step on zero gradients.

    The keys need not be the same, as a release may add one. A key that `saved` lacks keeps the
    value that it has in `like`.
    """
    state = {index: dict(values) for index, values in like.state_dict()["state"].items()}
    for name, tensor in saved.items():
        index, _, key = name.partition(".")
        _require(index in map(str, state))
        values = state[int(index)]
        _require(tensor.shape == torch.as_tensor(values.get(key, tensor)).shape)
        _require(key != "step" or tensor >= 0)
        if isinstance(known := values.get(key), Tensor):
            values[key] = tensor.to(known.dtype, copy=True)
        else:
            values[key] = tensor.clone() if tensor.ndim else tensor.item()
    return state
