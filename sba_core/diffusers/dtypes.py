"""The number formats that the command stores the UNet in, and computes in, on each device.

The choices are those of SBA Load SDXL, which has ComfyUI's knowledge of cards to ask.
"""

import re
from typing import NamedTuple

import torch

from ..settings import DTYPES, ModelSettings

# The GTX 16 series and its workstation and laptop kin give NaN in fp16.
_BROKEN_FP16 = re.compile(r"\b(GTX 16\d0|T(500|550|600|1000|1200|2000)|MX[45]50|CMP 30HX)\b")
_AMD_WITHOUT_BF16 = re.compile(r"gfx(8..|90[06]|10..)\b")  # up to RDNA 2


class Dtypes(NamedTuple):
    weights: torch.dtype
    compute: torch.dtype


def _native_half(device: torch.device) -> torch.dtype | None:
    """The best 16-bit format that the accelerator computes in well, if there is one."""
    if device.type != "cuda":
        return torch.float16
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return torch.float16 if _AMD_WITHOUT_BF16.match(card.gcnArchName) else torch.bfloat16
    if card.major >= 8:
        return torch.bfloat16
    return torch.float16 if card.major == 7 and not _BROKEN_FP16.search(card.name) else None


def dtypes_for(settings: ModelSettings, device: torch.device) -> Dtypes:
    """Weights in a format that the card lacks are cast to fp32 as they are used."""
    chosen = None if settings.dtype == "auto" else getattr(torch, DTYPES[settings.dtype])
    if device.type == "cpu":
        return Dtypes(chosen or torch.float32, chosen or torch.float32)
    native = _native_half(device)
    weights = chosen or native or torch.float16
    has_it = device.type != "cuda" or native in (weights, torch.bfloat16)
    return Dtypes(weights, weights if has_it else torch.float32)
