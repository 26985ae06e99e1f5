"""The miniature, and the README's demo command."""

import itertools
import re
import subprocess
import sys

import numpy as np
import torch
from PIL import Image
from support import MINI

from demo.miniature import world
from harness.environment import ROOT


def nearest_colour(pixel):
    return min(world.COLOURS, key=lambda name: np.abs(pixel - world.COLOURS[name]).sum())


def shape_of(mask):
    """By how much of its box a figure fills, and whether its weight sits low."""
    rows, columns = np.nonzero(mask)
    box = mask[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    if box[len(box) // 2 :].sum() > 0.64 * box.sum():
        return "triangle"
    return "square" if box.mean() > 0.88 else "circle" if box.mean() > 0.69 else "cross"


def test_the_miniature_is_small():
    assert sum(file.stat().st_size for file in MINI.rglob("*") if file.is_file()) <= 20_000_000


def test_the_miniature_follows_its_prompts_in_shape_and_colour(shared_pipeline):
    wanted = list(itertools.product(world.COLOURS, world.SHAPES))
    pictures = shared_pipeline(
        [f"a {colour} {shape}" for colour, shape in wanted],
        num_inference_steps=20,
        guidance_scale=3.0,
        generator=torch.Generator().manual_seed(0),
    ).images
    drawn = []
    for pixels in (np.array(picture, dtype=int) for picture in pictures):
        figure = np.ptp(pixels, axis=2) > 80  # every background is a grey
        drawn.append((nearest_colour(np.median(pixels[figure], axis=0)), shape_of(figure)))
    assert pictures[0].size == (128, 128)
    assert sum(a == b for a, b in zip(drawn, wanted, strict=True)) >= 23, drawn


def test_the_demo_teaches_the_datasets_look(tmp_path):
    command = [sys.executable, ROOT / "dev.py", "demo", "--output", tmp_path]
    said = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", said).groups())
    assert after < before / 2

    # Down the left edge of each picture, where there is only background.
    sheet = np.array(Image.open(tmp_path / "before_after.png"), dtype=int)
    look, base, adapted = (sheet[24 + 134 * row :][:128, 152::134] for row in range(3))
    assert np.abs(adapted - look).mean() < np.abs(base - look).mean() / 3
