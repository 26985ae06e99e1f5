"""An adapter's layer adds B SiLU(M A x). Its nearest LoRA is B C x, with C by least squares.

The x are the layer's real inputs while the adapter makes pictures of a prompt.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..adapter.attachment import Attachment
from ..adapter.stacked import Layer, UNetAdapter
from ..adapter.unet import UNetView
from ..errors import SBAError
from ..frozen.weights import lend
from ..progress import Listener, Progress, ignore
from ..settings import ExportSettings
from ..training import euler
from ..training.backbone import Backbone, Sampling

_ROOM = 600_000_000  # bytes of covariances at a time. SDXL's come to 2.2 GB
_RIDGE = 0.02

LoRA = Mapping[str, tuple[Tensor, Tensor]]  # by layer: down [r, in] and up [out, r]


class Fitted(NamedTuple):
    lora: LoRA
    error: float  # of the change that it makes to the UNet's answer, as a share of the adapter's


class _Gathering(Attachment):
    """Sums x^T x and hidden^T x, for some of the groups of layers that share their x."""

    def __init__(self, adapter: UNetAdapter, unet: UNetView, groups: Sequence[int]) -> None:
        super().__init__(adapter, unet)
        self.sums: dict[int, Any] = dict.fromkeys(groups, 0.0)

    def _after_linear(
        self, group: int, position: int, layer: nn.Module, args: tuple[Tensor, ...], y: Tensor
    ) -> Tensor:
        if position == 0 and group in self.sums and (call := self._call()):
            x = args[0].flatten(0, -2).float()
            hidden = torch.cat(call.project(args[0], group).hidden, 1).float()
            self.sums[group] += torch.cat([x, hidden], 1).T @ x
        return super()._after_linear(group, position, layer, args, y)


def _ridged(gram: Tensor, ridge: float) -> Tensor:
    """Each feature by its own size, as a few of CLIP's are hundreds of times the others'."""
    return gram + (ridge * gram.diagonal() + 1e-30).diag()


def _solve(sums: Tensor, layers: list[Layer], tensors: Mapping[str, Any]) -> Iterator[Tensor]:
    """Each layer's C. Where the inputs say nothing, as of other prompts, it keeps to A's rows."""
    gram, cross = sums.to("cpu", torch.float64).tensor_split([layers[0].in_features])
    first = []
    for layer, own in zip(layers, cross.chunk(len(layers)), strict=True):
        A = tensors[layer.name]["lora_A"].to(gram)
        first.append(torch.linalg.solve(_ridged(A @ gram @ A.T, _RIDGE**2), A @ own.T).T @ A)
    guess = torch.cat(first)
    C = guess + torch.linalg.solve(_ridged(gram, _RIDGE), (cross - guess @ gram).T).T
    yield from C.chunk(len(layers))


def _balanced(down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """In fp16, as LoRAs are, with like norms so that neither factor leaves its range."""
    ratio = ((up.norm() + 1e-12) / (down.norm() + 1e-12)).sqrt()
    return (down * ratio).half().contiguous(), (up / ratio).half().contiguous()


def _turns(adapter: UNetAdapter) -> list[list[int]]:
    turns, used = [list[int]()], 0
    for group, layers in enumerate(adapter.by_source):
        size = 4 * layers[0].in_features * (layers[0].in_features + len(layers) * adapter.rank)
        if used and used + size > _ROOM:
            turns, used = [*turns, []], 0
        turns[-1].append(group)
        used += size
    return turns


@contextmanager
def applied(lora: LoRA, unet: UNetView) -> Iterator[None]:
    def add(down: Tensor, up: Tensor, _: nn.Module, args: tuple[Tensor, ...], y: Tensor) -> Tensor:
        return y + F.linear(F.linear(args[0], down.to(y)), up.to(y))

    with ExitStack() as undo:
        for name, factors in lora.items():
            undo.enter_context(unet.linears[name].register_forward_hook(partial(add, *factors)))
        yield


@torch.inference_mode(False)
@torch.no_grad()
def fit_lora(
    backbone: Backbone,
    adapter: UNetAdapter,
    prompt: str,
    size: tuple[int, int],
    settings: ExportSettings,
    listener: Listener = ignore,
) -> Fitted:
    """The error is measured on one more picture, which the fit has not seen."""
    adapter.check_fits(backbone.unet)
    texts = backbone.encode_prompt(prompt), backbone.encode_prompt("")
    adapter, turns, each = adapter.copy(), _turns(adapter), 2 * settings.steps
    ticks, total = count(1), each * (settings.pictures * len(turns) + 3)

    def tick() -> None:
        listener(Progress("Fitting a LoRA", next(ticks), total))

    def calls_for(seed: int) -> list[euler.Call]:
        calls: list[euler.Call] = []

        def keep(call: euler.Call) -> None:
            calls.append(call)
            tick()

        euler.sample(backbone, *texts, Sampling(size, seed, settings.steps, settings.cfg), keep)
        return calls

    def answers(calls: list[euler.Call]) -> Iterator[Tensor]:
        for inputs, _ in calls:
            tick()
            yield backbone.predict(*inputs).float()

    backbone.make_room()
    with backbone.denoising(whole=True), ExitStack() as undo:
        lend(undo, unet := backbone.unet, backbone.device, backbone.dtype)
        tensors, lora, calls = adapter.to(backbone.device).layer_tensors(), {}, list[euler.Call]()
        for groups in turns:
            with (gathering := _Gathering(adapter, unet, groups)):
                if calls:
                    list(answers(calls))
                else:
                    calls = [call for seed in range(settings.pictures) for call in calls_for(seed)]
            for group in groups:
                layers, sums = adapter.by_source[group], gathering.sums.pop(group)
                if not sums.isfinite().all():
                    raise SBAError("The model gave NaN. Load it in bf16 instead of fp16.")
                for layer, C in zip(layers, _solve(sums, layers, tensors), strict=True):
                    lora[layer.name] = _balanced(C, tensors[layer.name]["lora_B"].to(C))

        with Attachment(adapter, unet):
            calls = calls_for(settings.pictures)
        adapted = torch.cat([answer for _, answer in calls])
        base = torch.cat(list(answers(calls)))
        with applied(lora, unet):
            near = torch.cat(list(answers(calls)))
    return Fitted(lora, float((near - adapted).norm() / (adapted - base).norm().clamp(min=1e-30)))
