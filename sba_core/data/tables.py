"""Caption tables: imagefolder's metadata.jsonl and metadata.csv, and kohya's meta_lat.json."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..errors import SBAError
from . import captions, images
from .documents import parse_json
from .listing import File, suffix_of

_NAME = re.compile(r"(meta(data)?|captions?)([-_. ].*)?\.(jsonl?|csv|parquet)", re.IGNORECASE)
MAX_BYTES, MAX_LINES = 100_000_000, 1_000_000
_FILE, _CAPTIONS = "file_name", ("text", "caption", "prompt", "captions", "tags")
_COLUMNS = f"{_FILE}, and text, caption or prompt"
_HEADER_WITHIN = 50  # lines; spreadsheets put titles above it


class Row(NamedTuple):
    line: int
    file_name: str = ""
    caption: str = ""
    fault: str = ""
    certain: bool = True  # that it is meant as a caption. An album's metadata.json holds none


def is_table(name: str) -> bool:
    return bool(_NAME.fullmatch(name.rpartition("/")[2]))


def read_table(file: File) -> tuple[Iterator[Row], bool]:
    """Return its rows, and whether it was read as Windows-1252. Raise if no row can be read."""
    if file.name.lower().endswith(".parquet"):
        raise SBAError("in Parquet, which is not read; save it as metadata.csv")
    text, guessed = captions.decoded(file, MAX_BYTES)
    if suffix_of(file.name) == ".json":
        return _document_rows(parse_json(text)), guessed
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise SBAError(f"longer than the limit of {MAX_LINES:,} lines")
    lines = list(io.StringIO(text, newline=None))
    if file.name.lower().endswith(".csv"):
        return _csv_rows(lines), guessed
    if text.lstrip().startswith("["):
        raise SBAError("one JSON array; save it with one object on each line and no [ ] around")
    return _json_rows(lines), guessed


def _column(name: str) -> str:
    return re.sub(r"^(file[ -]?name|image_path)$", _FILE, captions.tidy(name).lower())


def _row(line: int, cells: Mapping[str, object]) -> Row:
    name, texts = cells.get(_FILE), [cells[c] for c in _CAPTIONS if c in cells]
    text = next(filter(None, texts), "")
    if isinstance(text, list) and all(isinstance(each, str) for each in text):
        text = (", " if text is cells.get("tags") else "\n").join(map(captions.tidy, text))
    elif isinstance(text, str):
        text = captions.tidy(text)
    if not (texts and name and isinstance(name, str) and isinstance(text, str)):
        return Row(line, fault=f"it needs {_COLUMNS}, as text")
    if len(text.encode(errors="replace")) > captions.MAX_BYTES:
        return Row(line, fault=f"its caption is over the limit of {captions.MAX_BYTES:,} bytes")
    return Row(line, name.strip(), "\n".join(filter(None, text.split("\n"))))


def _document_rows(document: object) -> Iterator[Row]:
    """Yield the rows of a list, or of an object that has the captions under the pictures' names.

    kohya's entries are objects with a `caption`, `tags` or both.
    """
    if isinstance(document, list):
        for number, entry in enumerate(document, 1):
            cells = entry if isinstance(entry, dict) else {}
            yield _row(number, {_column(name): value for name, value in cells.items()})
        return
    entries = document.items() if isinstance(document, dict) else ()
    for number, (name, entry) in enumerate(entries, 1):
        cells = entry if isinstance(entry, dict) else {"text": entry}
        cells = {_column(column): value for column, value in cells.items()}
        caption, tags = cells.get("caption"), cells.get("tags")
        if isinstance(caption, str) and isinstance(tags or "", str):
            too_long = len(caption) + len(tags or "") > captions.MAX_BYTES  # which _row refuses
            lines = [caption] if too_long else captions.alternatives(caption).split("\n")
            cells = {"text": [", ".join(filter(None, (line, tags))) for line in lines]}
        if cells.keys() & _CAPTIONS:
            row = _row(number, {**cells, _FILE: name})
            yield row._replace(
                certain=isinstance(entry, dict) or suffix_of(name) in images.SUFFIXES
            )


def _json_rows(lines: list[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not (line := line.strip(" ,\t\n\x1a\ufeff")):
            continue
        try:
            cells = {_column(name): value for name, value in json.loads(line).items()}
        except (ValueError, RecursionError, AttributeError):
            yield Row(number, fault="it is not one whole JSON object")
        else:
            yield _row(number, cells)


def _csv_rows(lines: list[str]) -> Iterator[Row]:
    for above, line in enumerate(lines[:_HEADER_WITHIN], 1):
        for separator in ",;\t|":
            header = [_column(cell.strip().strip('"')) for cell in line.split(separator)]
            if _FILE in header and set(header) & set(_CAPTIONS):
                return _rows_below(_without_empty_end(header), separator, lines[above:], above)
    return iter([Row(1, fault=f"there is no header with the columns {_COLUMNS}")])


def _without_empty_end(cells: list[str]) -> list[str]:
    while cells and not captions.tidy(cells[-1]):
        cells.pop()
    return cells


def _rows_below(header: list[str], separator: str, lines: list[str], above: int) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    last = len(header) - 1
    while reader.line_num < len(lines):
        number = above + reader.line_num + 1
        try:
            cells = _without_empty_end(next(reader))
        except csv.Error as error:
            end = above + reader.line_num
            yield Row(number, fault=f"check the quotes from here to line {end} ({error})")
            continue
        if header[last] in _CAPTIONS and len(cells) > len(header):  # typed with commas, no quotes
            typed = "".join(lines[number - above - 1 : reader.line_num])
            before = last + "".join(cells[:last]).count(separator)
            cells[last:] = typed.split(separator, before)[-1:]
        if len(cells) > len(header):
            yield Row(number, fault="it has more cells than the header; put the caption in quotes")
        elif cells:
            yield _row(number, dict(zip(header, cells + [""] * last, strict=False)))
