"""The training crops to look at: a contact sheet with captions, or each as a file."""

import math
from pathlib import Path

from PIL import Image

from ..ahead import work_through
from ..errors import SBAError
from ..lettering import ACCENT, BACKGROUND, LETTER, LINE, write
from ..progress import Listener, ignore
from .dataset import Dataset, Example
from .report import is_cropped_heavily
from .store import key_of

TILES = 48
_TILE, _GAP, _LINES = 192, 8, 4


def _shown(dataset: Dataset) -> list[Example]:
    """All of a small dataset. Of a large one, the heavy crops and an even spread of the rest."""
    everything = dataset.everything
    chosen = {i for i, e in enumerate(everything) if is_cropped_heavily(e)}
    chosen = set(sorted(chosen)[: TILES // 4])
    rest = [index for index in range(len(everything)) if index not in chosen]
    count = min(len(rest), TILES - len(chosen))
    chosen |= {rest[n * len(rest) // count] for n in range(count)}
    return [everything[index] for index in sorted(chosen)]


def _crop(dataset: Dataset, example: Example) -> Image.Image:
    """Small, and darkened where a mask leaves it out."""
    width, height = example.framing.bucket
    size = width * _TILE // max(width, height), height * _TILE // max(width, height)
    key = key_of("tile", example.pixels_key, example.mask_key)
    if stored := dataset.store.get(key):
        return Image.frombytes("RGB", size, stored)
    try:
        tile, mask = example.crop(size)
    except SBAError as error:
        raise SBAError(f"{example.name} is {error}. Run again.") from error
    if mask is not None:
        tile = Image.composite(tile, tile.point(lambda value: value // 4), mask)
    dataset.store.put(key, tile.tobytes())
    return tile


def _labelled(crop: Image.Image, heading: str, caption: str) -> Image.Image:
    cell = Image.new("RGB", (_TILE, _TILE + LINE * (_LINES + 1) + 4), BACKGROUND)
    cell.paste(crop, ((_TILE - crop.width) // 2, _TILE - crop.height))
    fits = round(_TILE / LETTER)
    write(
        cell,
        (0, _TILE + 2),
        heading if len(heading) <= fits else f"...{heading[3 - fits :]}",
        ACCENT,
    )
    write(cell, (0, _TILE + 2 + LINE), caption, width=_TILE, lines=_LINES)
    return cell


def contact_sheet(dataset: Dataset, listener: Listener = ignore) -> Image.Image:
    regularising, cells = set(map(id, dataset.regularisation)), []

    def add(example: Example, crop: Image.Image) -> None:
        heading = example.name + f" x{example.repeats}" * (example.repeats > 1)
        heading += " (reg.)" * (id(example) in regularising)
        cells.append(_labelled(crop, heading, example.caption))

    with dataset.store.in_use():
        shown = _shown(dataset)
        work_through("Drawing the sheet", shown, lambda e: _crop(dataset, e), add, listener)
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
        path.parent.mkdir(parents=True, exist_ok=True)
        example.crop().pixels.save(path, compress_level=1)

    work_through("Exporting", jobs, save, lambda *_: None, listener)
