"""What a bug report has to say about the card and the software."""

import platform
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec

import psutil
import torch
from blake3 import blake3

from harness import simulated_card
from harness.environment import ROOT

from .report import Row


def _source_digest() -> str:
    """Names the pack's code with no need for git, and whatever its line endings."""
    digest = blake3()
    files = (path for name in ("nodes", "sba_core") for path in (ROOT / name).rglob("*.py"))
    for path in sorted(files, key=lambda path: path.relative_to(ROOT).as_posix()):
        digest.update(path.read_text("utf-8").encode())
    return str(digest.hexdigest(6))


def describe() -> Iterator[Row]:
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    free, total = torch.cuda.mem_get_info()
    facts = {
        "Card": f"{card.name}, capability {card.major}.{card.minor}, "
        f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free",
        "System": f"{platform.system()} {platform.release()}, "
        f"{psutil.virtual_memory().total / 1e9:.0f} GB of RAM",
        "Software": f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"ComfyUI {import_module('comfyui_version').__version__}, "
        f"{'with' if find_spec('triton') else 'no'} Triton, the pack's code {_source_digest()}",
    }
    if simulated_card.installed:
        facts["Note"] = "This is not a GPU. Nothing is really compiled, and no time is a card's."
    yield from (Row(name, "", fact) for name, fact in facts.items())
