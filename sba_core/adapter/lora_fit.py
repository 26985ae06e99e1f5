"""An adapter's layer adds B SiLU(M A x). Its nearest LoRA is B C x, with C by least squares.

The x are the layer's real inputs for the adapter's own pictures of a prompt, noised as in training.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from ..memory.weights import load_frozen_weights
from ..model import sampler
from ..model.backbone import Backbone, Sampling, Text
from ..model.loss import Sample, noised
from ..model.numerics import nan_remedy
from ..progress import Listener, Progress, ignore
from ..settings import ExportSettings

_ROOM = 600_000_000  # bytes of covariances at a time. SDXL's take four turns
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
    """Add a ridge by each feature's size, as a few of CLIP's are hundreds of times the rest."""
    return gram + (ridge * gram.diagonal() + 1e-30).diag()


def _solve(sums: Tensor, layers: list[Layer], tensors: Mapping[str, Any]) -> Iterator[Tensor]:
    """Solve for each layer's C. It keeps to A's rows where the inputs say nothing (new prompts)."""
    gram, cross = sums.cpu().double().tensor_split([layers[0].in_features])
    first = []
    for layer, own in zip(layers, cross.chunk(len(layers)), strict=True):
        A = tensors[layer.name]["lora_A"].to(gram)
        first.append(torch.linalg.solve(_ridged(A @ gram @ A.T, _RIDGE**2), A @ own.T).T @ A)
    guess = torch.cat(first)
    C = guess + torch.linalg.solve(_ridged(gram, _RIDGE), (cross - guess @ gram).T).T
    yield from C.chunk(len(layers))


def _balanced(down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Cast to fp16, as LoRAs are, with like norms so that neither factor leaves its range."""
    ratio = ((up.norm() + 1e-12) / (down.norm() + 1e-12)).sqrt()
    return (down * ratio).half().contiguous(), (up / ratio).half().contiguous()


def _turns(adapter: UNetAdapter) -> list[list[int]]:
    turns, used = [list[int]()], 0
    for group, layers in enumerate(adapter.by_shared_input):
        size = 4 * layers[0].in_features * (layers[0].in_features + len(layers) * adapter.rank)
        if used and used + size > _ROOM:
            turns, used = [*turns, []], 0
        turns[-1].append(group)
        used += size
    return turns


def _noised_again(
    backbone: Backbone, latents: list[Tensor], positive: Text, negative: Text, count: int
) -> Iterator[Sequence[Tensor]]:
    """Yield arguments for `predict`. A third have the negative prompt, as a LoRA acts on it."""
    generator, span = torch.Generator().manual_seed(0), range(len(backbone.schedule))
    for latent in latents:
        sides = [8.0 * side for side in latent.shape[1:]]
        for number, t in enumerate(backbone.schedule.draw(span, count, generator)[0]):
            text = Text(
                *(part.to(backbone.dtype) for part in (positive if number % 3 else negative))
            )
            sample = Sample(latent, text, torch.tensor([*sides, 0, 0, *sides]))
            yield noised(backbone, [sample], t[None], generator)[:5]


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
    """Fit the nearest LoRA, and measure its error on a picture that the fit has not seen."""
    adapter.check_compatible(backbone.unet)
    positive, negative = backbone.encode_prompt(prompt), backbone.encode_prompt("")
    adapter, turns, each = adapter.copy(), _turns(adapter), 2 * settings.steps
    how, ticks = Sampling(size, 0, settings.steps, settings.cfg), count(1)
    total = how.calls * (settings.pictures + 3) + each * settings.pictures * len(turns)

    def tick() -> None:
        listener(Progress("Fitting a LoRA", next(ticks), total))

    def sampled(seed: int) -> tuple[Tensor, list[sampler.Call]]:
        calls: list[sampler.Call] = []

        def keep(call: sampler.Call) -> None:
            calls.append(call)
            tick()

        with Attachment(adapter, backbone.unet):
            seeded = how._replace(seed=seed)
            return sampler.sample(backbone, positive, negative, seeded, seen=keep), calls

    def answers(inputs: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        found = []
        for arguments in inputs:
            found.append(backbone.predict(*arguments).float())
            tick()
        return found

    backbone.free_memory()
    with backbone.denoising(whole=True, prompt=prompt), ExitStack() as undo:
        load_frozen_weights(undo, unet := backbone.unet, backbone.device, backbone.dtype)
        tensors, lora = adapter.to(backbone.device).layer_tensors(), {}
        pictures = [sampled(seed)[0][0].cpu() for seed in range(settings.pictures)]
        for groups in turns:
            with (gathering := _Gathering(adapter, unet, groups)):
                answers(_noised_again(backbone, pictures, positive, negative, count=each))
            for group in groups:
                layers, sums = adapter.by_shared_input[group], gathering.sums.pop(group)
                if not sums.isfinite().all():
                    remedy = nan_remedy("Lower cfg", backbone.dtype)
                    raise SBAError(f"The model gave NaN. {remedy}")
                for layer, C in zip(layers, _solve(sums, layers, tensors), strict=True):
                    lora[layer.name] = _balanced(C, tensors[layer.name]["lora_B"].to(C))

        inputs, outputs = zip(*sampled(settings.pictures)[1], strict=True)
        adapted, base = torch.cat(outputs), torch.cat(answers(inputs))
        with applied(lora, unet):
            near = torch.cat(answers(inputs))
    return Fitted(lora, float((near - adapted).norm() / (adapted - base).norm().clamp(min=1e-30)))
