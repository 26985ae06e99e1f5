"""What the adapters draw, at CFG 7."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from PIL import Image

from demo.miniature import world
from sba_core import apply_adapter
from sba_core.adapter.attachment import Attachment
from sba_core.adapter.lora_fit import LoRA, applied
from sba_core.adapter.stacked import UNetAdapter
from sba_core.diffusers.unet import view_of
from sba_core.drawing import BACKGROUND, LINE, write

from .learners import Learned

POSITIVE_ONLY, FOLLOWING = "SBA, locked on the positive alone", "SBA, locked"
_CELL, _LEFT, _TOP = world.SIZE + 4, 80, 3 * LINE + 6
Row = dict[str, list[Image.Image]]


def row(
    pipeline: Any, lora: Learned, locked: UNetAdapter, exported: LoRA, prompts: list[str], bare: str
) -> Row:
    """`prompts` hold the trigger, and `bare` does not."""
    unet = pipeline.unet

    def drawn(texts: list[str], using: Callable[[], Any] = ExitStack, own: Any = unet) -> Any:
        seeds = [torch.Generator().manual_seed(seed) for seed in range(len(texts))]
        pipeline.unet = own
        with using():
            images = pipeline(
                texts, num_inference_steps=20, guidance_scale=7, generator=seeds
            ).images
        pipeline.unet = unet
        return images

    positive = torch.arange(2 * len(prompts)) >= len(prompts)
    view, with_lora = view_of(unet), lora.backbone.unet.module
    return {
        "LoRA": drawn(prompts, own=with_lora),
        FOLLOWING: drawn(prompts, lambda: apply_adapter(unet, locked)),
        POSITIVE_ONLY: drawn(prompts, lambda: Attachment(locked, view, 1, lambda _: positive)),
        "SBA exported as a LoRA": drawn(prompts, lambda: applied(exported, view)),
        "No trigger: base model": drawn([bare]),
        "No trigger: LoRA": drawn([bare], own=with_lora),
        "No trigger: SBA, locked": drawn([bare], lambda: apply_adapter(unet, locked)),
    }


def distance(images: list[Image.Image], targets: list[Image.Image]) -> float:
    """The mean absolute difference from the held-out picture of each prompt, out of 255."""
    return float(np.abs(np.array(images, dtype=float) - np.array(targets, dtype=float)).mean())


def grid(rows: dict[str, Row]) -> Image.Image:
    headings = list(next(iter(rows.values())))
    size = _LEFT + len(headings) * _CELL, _TOP + len(rows) * _CELL
    sheet = Image.new("RGB", size, BACKGROUND)
    for column, heading in enumerate(headings):
        write(sheet, (_LEFT + column * _CELL, 4), heading, width=world.SIZE, lines=3)
    for line, (name, pictures) in enumerate(rows.items()):
        write(sheet, (4, _TOP + line * _CELL + world.SIZE / 2), name, anchor="lm")
        for column, heading in enumerate(headings):
            sheet.paste(pictures[heading][0], (_LEFT + column * _CELL, _TOP + line * _CELL))
    return sheet
