"""The number formats that the command stores the UNet in, and computes in, on each device.

`auto` avoids what ComfyUI avoids, which SBA Load SDXL learns from ComfyUI itself.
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


def _best_on(device: torch.device) -> torch.dtype:
    """Return the narrowest format that the device computes in well, and bf16 before fp16."""
    if device.type != "cuda":
        return torch.float32 if device.type == "cpu" else torch.float16
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return torch.float16 if _AMD_WITHOUT_BF16.match(card.gcnArchName) else torch.bfloat16
    if card.major >= 8:
        return torch.bfloat16
    return torch.float32 if card.major < 7 or _BROKEN_FP16.search(card.name) else torch.float16


def dtypes_for(settings: ModelSettings, device: torch.device) -> Dtypes:
    """Choose the dtypes. A card that must compute in fp32 stores fp16, or SDXL would not fit."""
    if settings.dtype != "auto":
        chosen = getattr(torch, DTYPES[settings.dtype])
        return Dtypes(chosen, chosen)
    best = _best_on(device)
    cast = best == torch.float32 and device.type == "cuda"
    return Dtypes(torch.float16 if cast else best, best)
