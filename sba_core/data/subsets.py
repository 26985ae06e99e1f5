"""The parts that a dataset is read from: one folder, or those that another trainer's file lists.

That file is kohya's dataset TOML or OneTrainer's concepts, in the folder or given in its place.
"""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import SBAError
from ..settings import DatasetSettings, checked_settings
from . import captions, images
from .cache import key_of
from .documents import parse_json, parse_toml
from .listing import (
    ADD_A_ROOT,
    MAX_FILES,
    File,
    Roots,
    Skipped,
    is_within,
    list_folder,
    stamp_of,
    suffix_of,
)
from .structure import MAX_REPEATS, Role

MAX_SUBSETS = 200
_MAX_BYTES, _MAX_PARTS = 10_000_000, 32  # OneTrainer keeps statistics in its file
_MAX_TEXT = 1000
_KOHYA_SETTINGS = {
    "flip_aug": "flip",
    "shuffle_caption": "shuffle_tags",
    "keep_tokens": "keep_tags",
    "caption_tag_dropout_rate": "tag_dropout",
}
_KOHYA_SEPARATORS = {"keep_tokens_separator": "|||", "secondary_separator": ";;;"}
_KOHYA_FOLLOWED = {
    *_KOHYA_SETTINGS,
    *_KOHYA_SEPARATORS,
    *("subsets", "image_dir", "metadata_file", "conditioning_data_dir", "alpha_mask", "is_reg"),
    *("num_repeats", "class_tokens", "caption_extension", "caption_prefix", "caption_suffix"),
    *("enable_wildcard", "enable_bucket", "bucket_no_upscale"),
}
_ONETRAINER_ROLES = {
    "STANDARD": Role.TRAIN,
    "VALIDATION": Role.VALIDATION,
    "PRIOR_PREDICTION": Role.REGULARISATION,
}


@dataclass(frozen=True)
class Subset:
    folder: Path
    files: list[File]
    role: Role | None = None  # None leaves it to the folders' names
    repeats: int | None = None  # as does None here
    subject: str = ""  # the caption of a picture that has none
    caption: str = ""  # of every picture
    caption_suffixes: tuple[str, ...] = captions.SUFFIXES
    table: File | None = None
    masks: Sequence[File] = ()
    before: str = ""  # every caption
    after: str = ""
    separators: Mapping[str, str] = field(default_factory=dict)  # its own -> the usual one
    settings: Mapping[str, Any] = field(default_factory=dict)  # where the user left the default


@dataclass
class Subsets:
    subsets: list[Subset] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    remarks: dict[str, list[str]] = field(default_factory=dict)


def is_config_name(name: str) -> bool:
    return suffix_of(name) == ".toml" or (suffix_of(name) == ".json" and "concept" in name.lower())


def find_subsets(path: Path, roots: Roots) -> Subsets:
    """List a folder's files, or those of the folders that its config, or this one, names."""
    if path.is_file():
        return _Config(File(path.name, path, roots), may_leave_folder=True).follow()
    files, skipped = list_folder(path, roots)
    on_top = [file for file in files if "/" not in file.name and is_config_name(file.name)]
    configs = [file for file in on_top if _lists_folders(file)]
    if not configs:
        return Subsets([Subset(path.resolve(), files)], skipped)
    if len(configs) > 1:
        names = " and ".join(file.name for file in configs[:5])
        raise SBAError(f"{names} each say what to train. Choose one in place of the folder.")
    found = _Config(configs[0], may_leave_folder=False).follow()
    read = {file.name for subset in found.subsets for file in (*subset.files, *subset.masks)}
    left = [f.name for f in files if suffix_of(f.name) in images.SUFFIXES and f.name not in read]
    found.remarks[f"Pictures left out by {configs[0].name}"] = left
    return found


def fingerprint(path: Path, roots: Roots = None) -> str:
    """Return a hash that changes when a file of the dataset is added, removed or edited."""
    if path.is_file():
        found = find_subsets(path, roots)
        files = [f for s in found.subsets for f in (*s.files, *s.masks, s.table) if f]
        files, skipped = [File(path.name, path, roots), *files], found.skipped
    else:
        files, skipped = list_folder(path, roots)
    return key_of([(file.name, stamp_of(file.path)) for file in files], skipped)


def _lists_folders(file: File) -> bool:
    try:
        text = captions.read_text(file, _MAX_BYTES)
    except SBAError as error:
        raise SBAError(f"{file.name} is {error}, or move it out of the folder.") from None
    return bool(re.search(r'\b(image_dir|metadata_file)\s*=|"path"\s*:', text))


def _value(table: Mapping[str, Any], name: str, default: Any) -> Any:
    """Return a value of the default's type. A whole number may be written either way."""
    if (value := table.get(name)) is None:
        return default
    if type(default) is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not type(default):
        kinds = {str: "text", int: "a whole number", bool: "true or false", dict: "a table"}
        raise SBAError(f"{name} must be {kinds[type(default)]}, and is {value!r:.50}")
    if isinstance(value, str) and len(value) > _MAX_TEXT:
        raise SBAError(f"{name} is longer than {_MAX_TEXT} characters")
    return value


def _tables(value: Any) -> list[dict[str, Any]]:
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        raise SBAError("it lists no folders as kohya's dataset TOML or OneTrainer's concepts do")
    return value


def _repeats(table: Mapping[str, Any], name: str) -> int:
    if not 0 <= (repeats := _value(table, name, 1)) <= MAX_REPEATS:
        raise SBAError(f"{name} must be from 0 to {MAX_REPEATS}")
    return int(repeats)


class _Config:
    """Follows one file. Only one that the user has named may lead out of its own folder."""

    def __init__(self, file: File, may_leave_folder: bool) -> None:
        self._file, self._may_leave = file, may_leave_folder
        self._home, self._found = file.path.parent.resolve(), Subsets()
        self._ignored: set[str] = set()
        self._listed = 0

    def follow(self) -> Subsets:
        name = self._file.name
        try:
            if suffix_of(name) not in (".toml", ".json"):
                raise SBAError("not a folder, kohya's dataset TOML or OneTrainer's concepts file")
            text = captions.read_text(self._file, _MAX_BYTES)
            is_toml = suffix_of(name) == ".toml"
            subsets = self._kohya(parse_toml(text)) if is_toml else self._json(parse_json(text))
            for subset in subsets:
                DatasetSettings(**checked_settings(subset.settings))
                self._found.subsets.append(subset)
                if len(self._found.subsets) > MAX_SUBSETS:
                    raise SBAError(f"it lists more than {MAX_SUBSETS} folders")
        except SBAError as error:
            raise SBAError(f"{name}: {str(error).removesuffix('.')}.") from None
        listed = [self._name_of(subset.folder) or "." for subset in self._found.subsets]
        self._found.remarks[f"Folders read as {name} says"] = listed
        self._found.remarks[f"Keys of {name} that are not followed"] = sorted(self._ignored)
        return self._found

    def _json(self, document: Any) -> Iterator[Subset]:
        if isinstance(document, dict) and "datasets" in document:
            return self._kohya(document)
        return self._onetrainer(document.get("concepts") if type(document) is dict else document)

    def _kohya(self, document: Mapping[str, Any]) -> Iterator[Subset]:
        for dataset in _tables(document.get("datasets")):
            for own in _tables(dataset.get("subsets")):
                table = {**_value(document, "general", {}), **dataset, **own}
                self._ignored |= {
                    f"{key:.50}" for key in table.keys() - _KOHYA_FOLLOWED if table[key]
                }
                yield self._kohya_subset(table)

    def _kohya_subset(self, table: Mapping[str, Any]) -> Subset:
        def text(name: str) -> str:
            return str(_value(table, name, ""))

        named = self._named_file(text("metadata_file")) if text("metadata_file") else None
        folder = self._locate(text("image_dir")) if text("image_dir") or not named else self._home
        settings = {ours: table[name] for name, ours in _KOHYA_SETTINGS.items() if name in table}
        if _value(table, "alpha_mask", False):
            settings["masks"] = "alpha"
        suffix, masks = f".{text('caption_extension').lstrip('.')}", text("conditioning_data_dir")
        return Subset(
            folder,
            self._files(folder, with_subfolders=bool(named)),
            role=Role.REGULARISATION if _value(table, "is_reg", False) else Role.TRAIN,
            repeats=_repeats(table, "num_repeats"),
            subject=captions.tidy(text("class_tokens")),
            caption_suffixes=() if named else captions.SUFFIXES if suffix == "." else (suffix,),
            table=named,
            masks=self._files(self._locate(masks), with_subfolders=False) if masks else (),
            before=captions.tidy(text("caption_prefix")),
            after=captions.tidy(text("caption_suffix")),
            separators={text(key): usual for key, usual in _KOHYA_SEPARATORS.items() if text(key)},
            settings=settings,
        )

    def _onetrainer(self, concepts: Any) -> Iterator[Subset]:
        for concept in _tables(concepts):
            if not _value(concept, "enabled", True):
                continue
            text, image = _value(concept, "text", {}), _value(concept, "image", {})
            source = _value(text, "prompt_source", "sample")
            kind = "VALIDATION" if concept.get("validation_concept") else "STANDARD"
            role = _ONETRAINER_ROLES.get(_value(concept, "type", kind))
            if role is None or source not in ("sample", "concept", "filename"):
                raise SBAError("a concept has an unknown type or prompt_source")
            if _value(concept, "balancing_strategy", "REPEATS") != "REPEATS":
                raise SBAError("a concept is balanced by samples. Give it whole repeats instead")
            flips = "enable_random_flip", "enable_fixed_flip"
            settings = {
                "flip": any(_value(image, name, False) for name in flips),
                "shuffle_tags": _value(text, "enable_tag_shuffling", False),
                "keep_tags": _value(text, "keep_tags_count", 1),
                "captions": "file_names" if source == "filename" else "files",
            }
            if _value(text, "tag_dropout_enable", False):
                settings["tag_dropout"] = text.get("tag_dropout_probability", 0.0)
            self._ignored |= {
                f"{k:.50}" for k, on in image.items() if on is True and k not in flips
            }
            if concept.get("loss_weight", 1) != 1:
                self._ignored.add("loss_weight")
            folder = self._locate(_value(concept, "path", ""))
            files = self._files(folder, _value(concept, "include_subdirectories", False))
            repeats = _repeats(concept, "balancing" if "balancing" in concept else "repeats")
            subset = Subset(folder, files, role=role, repeats=repeats, settings=settings)
            if source == "concept":
                prompts = self._named_file(_value(text, "prompt_path", ""))
                try:
                    subset = replace(subset, caption=captions.read_caption(prompts)[0])
                except SBAError as error:
                    raise SBAError(f"its prompts' file {prompts.name} is {error}") from None
            yield subset

    def _candidates(self, written: str) -> Iterator[Path]:
        """Yield where a path may be: as written, and then ever less of its end beside the file."""
        path, roots = written.replace("\\", "/"), self._file.roots
        as_written = Path(os.path.normpath(self._home / path))
        # Compared as text first, since even looking at a stranger's network path contacts it.
        allowed = roots if self._may_leave else [self._home]
        if allowed is None or any(map(as_written.is_relative_to, allowed)):
            yield as_written
        parts = [p for p in posixpath.normpath(path).split("/") if p.strip(".") and ":" not in p]
        parts = parts[-_MAX_PARTS:]
        for base in (self._home, self._home.parent)[: 1 + self._may_leave]:
            yield from (base.joinpath(*parts[start:]) for start in range(len(parts)))
        if parts and parts[-1].casefold() == self._home.name.casefold():
            yield self._home

    def _locate(self, written: str, exists: Callable[[Path], bool] = os.path.isdir) -> Path:
        if not written or re.search("[\x00-\x1f\ud800-\udfff]", written):
            raise SBAError("a path is missing, or holds a \\ that was read as an escape")
        for path in self._candidates(written):
            if is_within(path, self._file.roots) and exists(path):
                return path
        remedy = "Put it beside that file, correct the path, or move that file out of the folder"
        if self._file.roots and self._may_leave:
            remedy = f"Put it beside that file, or {ADD_A_ROOT}"
        raise SBAError(f"{written!r:.200} is not found. {remedy}")

    def _name_of(self, path: Path) -> str:
        inside = path.is_relative_to(self._home)
        return "/".join(path.relative_to(self._home).parts if inside else path.parts[-2:])

    def _named_file(self, written: str) -> File:
        path = self._locate(written, os.path.isfile)
        return File(self._name_of(path), path, self._file.roots)

    def _files(self, folder: Path, with_subfolders: bool) -> list[File]:
        prefix = f"{self._name_of(folder)}/".lstrip("/")
        files, skipped = list_folder(folder, self._file.roots, prefix)
        self._found.skipped += skipped
        self._listed += len(files)
        if self._listed > MAX_FILES:
            raise SBAError(f"its folders hold over {MAX_FILES:,} files")
        files = [file for file in files if file.name != self._file.name]
        return [file for file in files if with_subfolders or "/" not in file.name[len(prefix) :]]
