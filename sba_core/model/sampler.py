"""Sampling as ComfyUI's KSampler does with euler and simple, so that both hosts' pictures agree."""

import re
from collections.abc import Callable, Sequence

import torch
from PIL import Image
from torch import Tensor

from ..adapter.stacked import UNetAdapter
from .backbone import Backbone, Sampling, Text

Call = tuple[tuple[Tensor, ...], Tensor]  # the arguments of `predict`, and its answer

_LEAST_SIGNAL = 4.8973451890853435e-08  # ComfyUI's stand-in for a terminal SNR of zero


@torch.no_grad()
def sample(
    backbone: Backbone, positive: Text, negative: Text, how: Sampling, seen: Callable[[Call], None]
) -> Tensor:
    """Sample a scaled latent, [1, 4, h, w]. The UNet must be on the backbone's device."""
    (width, height), schedule, device = how.size, backbone.schedule, backbone.device
    last, stride = len(schedule) - 1, len(schedule) / how.steps
    timesteps = [last - int(step * stride) for step in range(how.steps)]
    kept = schedule.alphas_cumprod[timesteps].double().clamp(min=_LEAST_SIGNAL)
    sigmas = [*((1 - kept) / kept).sqrt().tolist(), 0.0]
    sizes = torch.tensor([[height, width, 0, 0, height, width]], device=device)

    def predict(noisy: Tensor, t: int, text: Text) -> Tensor:
        inputs = (part.to(device, backbone.dtype) for part in (noisy, *(p[None] for p in text)))
        noisy, context, pooled = inputs
        arguments = noisy, torch.tensor([t], device=device), context, pooled, sizes
        seen((arguments, answer := backbone.predict(*arguments).float()))
        return answer

    generator = torch.Generator().manual_seed(how.seed)
    x = torch.randn(1, 4, height // 8, width // 8, generator=generator).to(device)
    x *= (1 + sigmas[0] ** 2) ** 0.5
    for t, sigma, following in zip(timesteps, sigmas, sigmas[1:], strict=False):
        alpha = (1 + sigma**2) ** -0.5
        unguided = None if how.cfg == 1 else predict(alpha * x, t, negative)
        guided = predict(alpha * x, t, positive)
        answer = guided if unguided is None else unguided.lerp(guided, how.cfg)
        noise = alpha * (answer + sigma * alpha * x) if schedule.v_prediction else answer
        x = x + (following - sigma) * noise
    return x


def picture_size(
    adapters: Sequence[UNetAdapter], width: int, height: int, usual: int = 1024
) -> tuple[int, int]:
    """Return the size. A side of 0 becomes the first adapter's trained one, or else `usual`."""
    said = adapters[0].metadata.get("modelspec.resolution", "") if adapters else ""
    found = re.fullmatch(r"([0-9]{2,4})x([0-9]{2,4})", said)
    trained = map(int, found.groups()) if found else (usual, usual)
    sides = (asked or side for asked, side in zip((width, height), trained, strict=True))
    width, height = (min(max(side, 64), 4096) // 8 * 8 for side in sides)
    return width, height


def as_image(pixels: Tensor) -> Image.Image:
    """Round [h, w, 3] in [0, 1] to bytes, as ComfyUI's Save Image does."""
    return Image.fromarray((pixels.nan_to_num() * 255).clamp(0, 255).byte().cpu().numpy())
