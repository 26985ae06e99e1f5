"""The training crops to look at: a contact sheet with captions, or each as a file."""

import math
from functools import partial
from pathlib import Path

from PIL import Image

from ..drawing import ACCENT, BACKGROUND, LETTER, LINE, save_drawing, write
from ..errors import SBAError
from ..prefetch import prefetch_map
from ..progress import Listener, ignore
from .cache import key_of
from .dataset import Dataset, Example
from .images import NoMemoryError
from .report import is_cropped_heavily

TILES = 48
_TILE, _GAP, _LINES = 192, 8, 4


def _shown(dataset: Dataset) -> list[Example]:
    """Pick all of a small dataset, or else the heavy crops and an even spread of the rest."""
    everything = dataset.everything
    chosen = {i for i, e in enumerate(everything) if is_cropped_heavily(e)}
    chosen = set(sorted(chosen)[: TILES // 4])
    rest = [index for index in range(len(everything)) if index not in chosen]
    count = min(len(rest), TILES - len(chosen))
    chosen |= {rest[n * len(rest) // count] for n in range(count)}
    return [everything[index] for index in sorted(chosen)]


def _crop(dataset: Dataset, example: Example) -> Image.Image:
    """Return a small crop, darkened where a mask leaves it out."""
    width, height = example.framing.bucket
    size = width * _TILE // max(width, height), height * _TILE // max(width, height)
    key = key_of("tile", example.pixels_key, example.mask_key)
    if cached := dataset.cache.get(key):
        return Image.frombytes("RGB", size, cached)
    try:
        tile, mask = example.crop(size)
    except NoMemoryError:
        raise
    except SBAError as error:
        raise SBAError(f"{example.name} is {error}. Run again.") from error
    if mask is not None:
        tile = Image.composite(tile, tile.point(lambda value: value // 4), mask)
    dataset.cache.put(key, tile.tobytes())
    return tile


def _labelled(crop: Image.Image, heading: str, caption: str) -> Image.Image:
    cell = Image.new("RGB", (_TILE, _TILE + LINE * (_LINES + 1) + 4), BACKGROUND)
    cell.paste(crop, ((_TILE - crop.width) // 2, _TILE - crop.height))
    letters = round(_TILE / LETTER)
    if len(heading) > letters:
        heading = f"...{heading[3 - letters :]}"
    write(cell, (0, _TILE + 2), heading, ACCENT)
    write(cell, (0, _TILE + 2 + LINE), caption, width=_TILE, lines=_LINES)
    return cell


def contact_sheet(dataset: Dataset, listener: Listener = ignore) -> Image.Image:
    regularising, cells = set(map(id, dataset.regularisation)), []

    def add(example: Example, crop: Image.Image) -> None:
        heading = f"{example.name} x{example.repeats}" if example.repeats > 1 else example.name
        if id(example) in regularising:
            heading += " (reg.)"
        cells.append(_labelled(crop, heading, example.caption))

    with dataset.cache.in_use():
        shown, cropped = _shown(dataset), partial(_crop, dataset)
        prefetch_map("Drawing the sheet", shown, prepare=cropped, finish=add, listener=listener)
    columns = min(len(cells), math.ceil(math.sqrt(len(cells) * 4 / 3)))
    width, height = (side + _GAP for side in cells[0].size)
    top = _GAP + LINE
    size = _GAP + columns * width, top + math.ceil(len(cells) / columns) * height
    sheet = Image.new("RGB", size, BACKGROUND)
    title = f"{len(cells)} of {len(dataset.everything)} pictures"
    write(sheet, (_GAP, _GAP // 2), title)
    for index, cell in enumerate(cells):
        row, column = divmod(index, columns)
        sheet.paste(cell, (_GAP + column * width, top + row * height))
    return sheet


def export_paths(dataset: Dataset, folder: Path) -> list[tuple[Example, Path]]:
    parts = (dataset.examples, folder), (dataset.regularisation, folder / "regularisation")
    return [(e, parent / f"{e.name}.png") for examples, parent in parts for e in examples]


def export(jobs: list[tuple[Example, Path]], listener: Listener = ignore) -> None:
    """Write each crop just as the VAE will get it."""

    def save(job: tuple[Example, Path]) -> None:
        example, path = job
        save_drawing(example.crop().pixels, path)

    prefetch_map("Exporting", jobs, prepare=save, finish=lambda *_: None, listener=listener)
