"""Whether a saved state has the tensors of its run. A checksum finds damage, but not a forgery."""

from collections.abc import Mapping

from torch import Tensor

from ..adapter.stacked import UNetAdapter
from ..optim.recipe import make_optimizer
from ..settings import TrainSettings

Shapes = dict[str, tuple[int, ...]]


def _moments(start: UNetAdapter, settings: TrainSettings) -> Shapes:
    groups = make_optimizer([start], settings).param_groups
    shapes: Shapes = {}
    for index, p in enumerate(p for group in groups for p in group["params"]):
        shapes[f"{index}.step"] = ()
        if settings.optimizer == "adamw":
            shapes |= {f"{index}.exp_avg": p.shape, f"{index}.exp_avg_sq": p.shape}
        else:
            shapes[f"{index}.second_moment"] = (len(p), 1, p.shape[2]) if p.ndim == 3 else p.shape
    return shapes


def belongs(start: UNetAdapter, settings: TrainSettings, saved: Mapping[str, Tensor]) -> bool:
    weights: Shapes = {name: tensor.shape for name, tensor in start.state_dict().items()}
    parts: dict[str, Shapes] = {"trainer.weights": weights}
    if settings.ema:
        parts["trainer.average"] = {name: p.shape for name, p in start.named_parameters()}
    optional: dict[str, Shapes] = {"best": weights, "trainer.optimizer": _moments(start, settings)}
    optional["trainer.scaler"] = {"scale": (), "_growth_tracker": ()}
    parts |= {p: shapes for p, shapes in optional.items() if any(n.startswith(p) for n in saved)}
    expected = {f"{part}.{name}": shape for part in parts for name, shape in parts[part].items()}

    losses, validation = saved.get("trainer.losses"), saved.get("validation")
    if losses is None or validation is None:
        return False
    expected |= {"trainer.losses": (losses.numel(),), "validation": (validation.numel() // 2, 2)}
    if {name: tensor.shape for name, tensor in saved.items()} != expected | {
        "trainer.attempts": ()
    }:
        return False
    steps, counts = validation[:, 0], [t for name, t in saved.items() if name.endswith(".step")]
    return bool(
        all(tensor.isfinite().all() for tensor in saved.values())
        and all(count >= 0 for count in counts)
        and 0 <= saved["trainer.attempts"] <= 2 * settings.steps + 1000  # each is replayed
        and 0 in steps
        and steps.max() <= len(losses) <= settings.steps
        and ("best" in parts) == bool(steps.any())
    )
