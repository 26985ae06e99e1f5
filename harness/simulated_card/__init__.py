"""A simulated NVIDIA card, for a machine with none. It computes real values, on the CPU.

A small C library stands in for the CUDA runtime, with the card's memory in RAM. So tensors are
plain tensors on "cuda:0", and torch's own allocators, streams, generators, autograd threads and
GradScaler run as they are. Each CUDA kernel in the dispatcher is then replaced by the CPU's kernel,
working on the same bytes. A second stand-in lets ComfyUI start with dynamic VRAM.

It cannot show speed, races between streams, cuDNN's and cuBLAS's workspaces, CUDA's rounding,
Triton, NCCL, or dynamic VRAM's paging.
"""

import os
import shutil
import sys
import warnings
from importlib.util import find_spec

from .card import HEADERS, Card, Model

__all__ = ["Card", "Model", "install", "installed", "why_unavailable"]

installed: Card | None = None


def why_unavailable() -> str:
    """Empty if the card can be simulated on this machine."""
    if sys.platform != "linux":
        return "the simulated card needs Linux"
    if not shutil.which("cc"):
        return "the simulated card needs a C compiler"
    if not all(folder.is_dir() for folder in HEADERS):
        return "the simulated card needs a CUDA 13 build of torch"
    return ""


def install(model: Model) -> Card:
    """Plug the card in, for the rest of this process."""
    global installed
    if reason := why_unavailable():
        raise RuntimeError(f"This cannot run here: {reason}.")
    if "torch" in sys.modules:
        raise RuntimeError("The simulated card must be installed before torch is imported.")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # what would be compiled runs eagerly, without Triton
    installed = card = Card(model)

    from .kernels import replace_kernels

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are being overridden
        replace_kernels(card)
    if find_spec("comfy_aimdo"):
        from .dynamic_vram import replace_aimdo

        replace_aimdo(card)
    return card
