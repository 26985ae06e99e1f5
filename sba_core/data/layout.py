"""What the names in a folder mean: which caption and mask are whose, and how often to repeat."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..errors import SBAError
from . import captions, images, tables
from .listing import File, Skipped

MAX_REPEATS = 1000  # a larger number is a year or a date
_MASK = "-masklabel"
_NOT_TRAINED = (_MASK, "-condlabel")  # OneTrainer's companions of a picture
_REPEATS = re.compile(r"0*([0-9]{1,4})_(.*)", re.DOTALL)
# These say what a folder is for, not what it shows.
_ROLES = {"train", "test", "validation", "img", "reg", "regularisation", "regularization"}
_NAMED_ROWS = 100


class Place(NamedTuple):
    repeats: int
    subject: str  # the name in a 10_name folder
    folder: str  # else the nearest folder's


def place_of(folders: Sequence[str]) -> Place:
    """Read the folders above a picture, given outermost first. The nearest number counts."""
    named = next((name for name in reversed(folders) if name.lower() not in _ROLES), "")
    for name in reversed(folders):
        if (match := _REPEATS.fullmatch(name)) and int(match[1]) <= MAX_REPEATS:
            return Place(int(match[1]), captions.tidy(match[2]), "")
    return Place(1, "", captions.tidy(named))


def is_kohya_project(files: Iterable[File]) -> bool:
    """Detect kohya's GUI's layout: `img/10_name` beside `reg`, and its samples under `model`."""
    return any(re.match(r"img/[0-9]+_[^/]*/", file.name, re.IGNORECASE) for file in files)


def suffix_of(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Layout:
    """Finds captions and masks among the listed files only, so no table can lead elsewhere."""

    def __init__(self, files: Sequence[File]) -> None:
        self._exact = {file.name: file for file in files}
        self._loose = {_loosely(file.name): file for file in files}
        self._unused = dict(self._exact)
        self.skipped: list[Skipped] = []
        self.pictures: list[File] = []
        self._rows: dict[str, str] = {}  # picture -> caption
        self._unreadable: dict[str, str] = {}  # the folder of a table -> why
        self.overruled: list[str] = []  # pictures whose row lost to a caption file

        for file in files:
            stem, suffix = posixpath.splitext(file.name.lower())
            if suffix in images.UNREAD:
                self._skip(file, f"{suffix} is not read; save it as PNG or JPEG")
            elif suffix in images.SUFFIXES and not stem.endswith(_NOT_TRAINED):
                self.pictures.append(self._unused.pop(file.name))
        for file in files:
            if posixpath.basename(file.name).lower() in tables.NAMES:
                self._read_table(self._unused.pop(file.name))

    @property
    def unused(self) -> list[str]:
        """The files that nothing has asked for so far."""
        return list(self._unused)

    def _skip(self, file: File, reason: str) -> None:
        self._unused.pop(file.name, None)
        self.skipped.append(Skipped(file.name, reason))

    def _find(self, name: str) -> File | None:
        return self._exact.get(name) or self._loose.get(_loosely(name))

    def _beside(self, picture: File, endings: Sequence[str]) -> File | None:
        for stem in (picture.name, posixpath.splitext(picture.name)[0]):
            for ending in endings:
                if found := self._find(stem + ending):
                    self._unused.pop(found.name, None)
                    return found
        return None

    def _read_table(self, table: File) -> None:
        folder, faults = posixpath.dirname(table.name), 0
        try:
            rows = tables.read_table(table)
        except SBAError as error:
            self._unreadable[folder] = f"its captions' table {table.name} is {error}"
            self._skip(table, str(error))
            return
        for row in rows:
            if fault := row.fault or self._take(folder, row):
                faults += 1
                if faults <= _NAMED_ROWS:
                    self._skip(table, f"line {row.line}: {fault}")
        if faults > _NAMED_ROWS:
            self._skip(table, f"{faults - _NAMED_ROWS:,} more bad rows")

    def _take(self, folder: str, row: tables.Row) -> str:
        """Give the row's caption to its picture, or say why not."""
        name = posixpath.normpath(posixpath.join(folder, row.file_name.replace("\\", "/")))
        if (picture := self._find(name)) is None:
            return f"there is no picture {row.file_name[:200]!r} beside or below the table"
        if row.caption and self._rows.setdefault(picture.name, row.caption) != row.caption:
            return f"{picture.name} has another caption already, which is used"
        return ""

    def mask_of(self, picture: File) -> File | None:
        return self._beside(picture, [f"{_MASK}.png"])

    def caption_of(self, picture: File) -> str:
        """Return its caption, or "" if it has none. Raise `SBAError` if that is unreadable."""
        text, row = "", self._rows.get(picture.name, "")
        if file := self._beside(picture, captions.SUFFIXES):
            try:
                text = captions.tidy(captions.read_text(file, captions.MAX_BYTES))
            except SBAError as error:
                raise SBAError(f"its caption {file.name} is {error}") from error
        if text and row and text != row:
            self.overruled.append(picture.name)
        folder = picture.name
        while folder and self._unreadable and not (text or row):
            if fault := self._unreadable.get(folder := posixpath.dirname(folder)):
                raise SBAError(fault)
        return text or row
