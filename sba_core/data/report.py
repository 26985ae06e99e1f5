"""What a dataset holds, in words and as a contact sheet."""

import math
from collections import Counter

from PIL import Image

from .folder import THUMBNAILS, Dataset

_GAP = 4


def describe(dataset: Dataset) -> str:
    examples = dataset.examples
    buckets = Counter(example.framing.bucket for example in examples).most_common()
    lines = [
        f"Pictures: {len(examples)}",
        "Sizes: " + ", ".join(f"{count} at {w}x{h}" for (w, h), count in buckets),
    ]
    if bare := sum(not example.captioned for example in examples):
        instead = "the trigger alone" if dataset.settings.trigger.strip() else "an empty prompt"
        lines.append(f"Without a .txt caption: {bare}, trained with {instead}")
    lines += [f"Skipped {name}: {reason}" for name, reason in dataset.skipped.items()]
    return "\n".join(lines)


def contact_sheet(dataset: Dataset) -> Image.Image:
    """The first pictures, cropped as they will be trained."""
    tiles = [example.thumbnail for example in dataset.examples[:THUMBNAILS] if example.thumbnail]
    columns = math.ceil(math.sqrt(len(tiles)))
    cell = max(tiles[0].size) + _GAP
    sheet = Image.new("RGB", (columns * cell, math.ceil(len(tiles) / columns) * cell), "#222")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        left, top = (cell - tile.width) // 2, (cell - tile.height) // 2
        sheet.paste(tile, (column * cell + left, row * cell + top))
    return sheet
