"""Which of a folder's captions and masks belong to which picture."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from ..errors import SBAError
from . import captions, images, tables
from .listing import MAX_DEPTH, File, Skipped, folder_of, suffix_of

_MASK = "-masklabel"
_NOT_TRAINED = (_MASK, "-condlabel")  # OneTrainer's companions of a picture
_MASK_FILE = f"{_MASK}.png"
_NAMED_ROWS = 100
CAPTION_LIKE = {
    ".txt",
    ".caption",
    ".captions",
    ".cap",
    ".tags",
    ".tag",
    ".wd14",
    ".booru",
    ".rtf",
}
_KOHYA_TABLES = ("meta_lat.json", "meta_clean.json")  # each holds all of those made before it
_ABSOLUTE = re.compile(r"/|[a-zA-Z]:/")


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Layout:
    """Finds captions and masks among the listed files only, so no table can lead elsewhere."""

    def __init__(self, files: Sequence[File], suffixes: Sequence[str], table: File | None) -> None:
        """Captions are in files with these `suffixes`, and in this `table` or else any found."""
        self._suffixes = suffixes
        self._exact = {file.name: file for file in files}
        self._loose = {_loosely(file.name): file for file in files}
        self._has_masks = any(name.endswith(_MASK_FILE) for name in self._loose)
        self._unused = dict(self._exact)
        self.skipped: list[Skipped] = []
        self.pictures: list[File] = []
        self._rows: dict[str, str] = {}  # picture -> caption
        self._unreadable: dict[str, str] = {}  # the folder of a table -> why
        self.overruled: list[str] = []  # pictures whose row lost to a caption file
        self.not_unicode: list[str] = []

        for file in files:
            stem, suffix = posixpath.splitext(file.name.lower())
            if suffix in images.UNREAD:
                self._skip(file, f"{suffix} is not read; save it as PNG or JPEG")
            elif suffix in images.SUFFIXES and not stem.endswith(_NOT_TRAINED):
                self.pictures.append(self._unused.pop(file.name))
        if table:
            self._read_table(table, "")
        for file in () if table else self._tables(files):
            self._read_table(file, folder_of(file.name))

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

    def _tables(self, files: Sequence[File]) -> Iterator[File]:
        """Yield the tables. A JSON file that is named after a picture is that picture's own."""
        for file in files:
            if not tables.is_table(file.name):
                continue
            if suffix_of(file.name) == ".json":
                folder = folder_of(file.name)
                later = (self._find(posixpath.join(folder, name)) for name in _KOHYA_TABLES)
                if next(filter(None, later), file) != file or self._named(_stem(file.name)):
                    continue
            yield file

    def _read_table(self, table: File, folder: str) -> None:
        self._unused.pop(table.name, None)
        try:
            rows, guessed = tables.read_table(table)
        except SBAError as error:
            self._unreadable[folder] = f"its captions' table {table.name} is {error}"
            self._skip(table, str(error))
            return
        self.not_unicode += [table.name] * guessed
        is_json, faults, taken = suffix_of(table.name) == ".json", 0, 0
        for row in rows:
            if not (fault := row.fault or self._take(folder, row, is_json)):
                taken += 1
            elif row.certain:
                faults += 1
                if faults <= _NAMED_ROWS:
                    self._skip(table, f"{'entry' if is_json else 'line'} {row.line}: {fault}")
        if faults > _NAMED_ROWS:
            self._skip(table, f"{faults - _NAMED_ROWS:,} more bad rows")
        if faults and not taken:
            self._unreadable[folder] = f"{table.name} gives no caption; mend it, or move it away"

    @cached_property
    def _by_ending(self) -> dict[str, list[File]]:
        """The pictures by each ending of their paths, with and without the extension."""
        found = defaultdict(list)
        for picture in self.pictures:
            parts = _loosely(picture.name).split("/")
            for ending in ("/".join(parts[start:]) for start in range(len(parts))):
                found[ending].append(picture)
                found[posixpath.splitext(ending)[0]].append(picture)
        return found

    def _named(self, path: str) -> list[File]:
        """Return the pictures whose paths end most like this one, from whichever machine."""
        parts = _loosely(path).split("/")[-MAX_DEPTH:]
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        return next(filter(None, map(self._by_ending.get, endings)), [])

    def _take(self, folder: str, row: tables.Row, by_ending: bool) -> str:
        """Give the row's caption to its picture, or say why not."""
        path = row.file_name.replace("\\", "/")
        picture = self._find(posixpath.normpath(posixpath.join(folder, path)))
        if picture is None and (by_ending or _ABSOLUTE.match(path)):
            named = self._named(posixpath.join(folder, path))
            if len(named) > 1:
                return f"{row.file_name[:200]!r} may be {named[0].name} or {named[1].name}"
            picture = named[0] if named else None
        if picture is None:
            return f"there is no picture {row.file_name[:200]!r} beside or below the table"
        if row.caption and self._rows.setdefault(picture.name, row.caption) != row.caption:
            return f"{picture.name} has another caption already, which is used"
        return ""

    def mask_of(self, picture: File) -> File | None:
        return self._beside(picture, [_MASK_FILE]) if self._has_masks else None

    def caption_of(self, picture: File) -> str:
        """Return its caption, or "" if it has none. Raise `SBAError` if that is unreadable."""
        text, row = "", self._rows.get(picture.name, "")
        if file := self._beside(picture, self._suffixes):
            try:
                text, guessed = captions.read_caption(file)
            except SBAError as error:
                raise SBAError(f"its caption {file.name} is {error}") from error
            self.not_unicode += [file.name] * guessed
        if text and row and text != row:
            self.overruled.append(picture.name)
        folder = picture.name
        while folder and self._unreadable and not (text or row):
            if fault := self._unreadable.get(folder := folder_of(folder)):
                raise SBAError(fault)
        return text or row

    def check_no_caption_is_missed(self, uncaptioned: Sequence[File]) -> None:
        """Stop at what looks like such a picture's caption, under another extension or folder."""
        with_pictures = {folder_of(picture.name) for picture in self.pictures}
        beside = {posixpath.splitext(_loosely(picture.name))[0]: picture for picture in uncaptioned}
        anywhere = {posixpath.basename(stem): picture for stem, picture in beside.items()}
        for name in self._unused:
            stem, suffix = posixpath.splitext(_loosely(name))
            apart = folder_of(name) not in with_pictures
            picture = anywhere.get(posixpath.basename(stem)) if apart else beside.get(stem)
            if picture and suffix in CAPTION_LIKE:
                wanted = posixpath.splitext(picture.name)[0] + (*self._suffixes, ".txt")[0]
                raise SBAError(
                    f"{picture.name} has no caption, and {name} looks like one. Save such files as "
                    f"{wanted} to use them, or move them out of the dataset."
                )
