"""The caption tables of Hugging Face's imagefolder: metadata.jsonl and metadata.csv."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..errors import SBAError
from . import captions
from .listing import File

NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
MAX_BYTES, MAX_LINES = 100_000_000, 1_000_000
_FILE, _CAPTIONS = "file_name", ("text", "caption")
_COLUMNS = f"{_FILE}, and {' or '.join(_CAPTIONS)}"
_HEADER_WITHIN = 50  # lines; spreadsheets put titles above it


class Row(NamedTuple):
    line: int
    file_name: str = ""
    caption: str = ""
    fault: str = ""


def read_table(file: File) -> Iterator[Row]:
    """Return the table's rows. Raise an `SBAError` at once if no row can be read."""
    if file.name.lower().endswith(".parquet"):
        raise SBAError("in Parquet, which is not read; save it as metadata.csv")
    text = captions.read_text(file, MAX_BYTES)
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise SBAError(f"longer than the limit of {MAX_LINES:,} lines")
    lines = list(io.StringIO(text, newline=None))
    if file.name.lower().endswith(".csv"):
        return _csv_rows(lines)
    if text.lstrip().startswith("["):
        raise SBAError("one JSON array; save it with one object on each line and no [ ] around")
    return _json_rows(lines)


def _column(name: str) -> str:
    return re.sub(r"^file[ -]?name$", _FILE, captions.tidy(name).lower())


def _row(line: int, cells: Mapping[str, object]) -> Row:
    name, texts = cells.get(_FILE), [cells[c] for c in _CAPTIONS if c in cells]
    text = next(filter(None, texts), "")
    if not (texts and name and isinstance(name, str) and isinstance(text, str)):
        return Row(line, fault=f"it needs {_COLUMNS}, as text")
    if len(text.encode(errors="replace")) > captions.MAX_BYTES:
        return Row(line, fault=f"its caption is over the limit of {captions.MAX_BYTES:,} bytes")
    return Row(line, name.strip(), captions.tidy(text))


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
