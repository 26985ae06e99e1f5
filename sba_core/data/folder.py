"""A folder of pictures, read into a checked list of examples."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ..errors import SBAError
from ..progress import Listener, Progress, ignore
from ..settings import DatasetSettings
from . import captions, images
from .buckets import STEP, Framing, choose_bucket

MAX_FILES = 200_000
_THUMBNAIL = 128
THUMBNAILS = 48


@dataclass(frozen=True)
class Example:
    path: Path
    caption: str
    framing: Framing
    captioned: bool
    thumbnail: Image.Image | None  # of the crop, for the first few

    def crop(self) -> Image.Image:
        try:
            return self.framing.apply(images.decode(self.path))
        except SBAError as error:
            raise SBAError(f"{self.path.name} changed after it was checked: {error}.") from error


@dataclass(frozen=True)
class Dataset:
    examples: tuple[Example, ...]
    skipped: dict[str, str]  # file -> reason
    settings: DatasetSettings


def is_listed(name: str) -> bool:
    """False for the files and folders that systems leave beside pictures."""
    return not name.startswith(".") and name != "__MACOSX"


def _files(folder: Path) -> Iterator[Path]:
    """The files, and the links to folders, which are not followed."""

    def refuse(error: OSError) -> None:
        raise SBAError(f"Cannot read the folder {error.filename}: {error.strerror}.") from error

    count = 0
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(filter(is_listed, folders))
        names += [name for name in folders if Path(parent, name).is_symlink()]
        count += len(names)
        if count > MAX_FILES:
            raise SBAError(f"{folder.name} holds over {MAX_FILES} files. Choose a smaller folder.")
        yield from (Path(parent, name) for name in sorted(filter(is_listed, names)))


def fingerprint(folder: Path) -> str:
    """Changes when a file in the folder is added, removed or edited."""
    stats = ((path, path.stat()) for path in _files(folder) if path.exists())
    listing = [(str(path.relative_to(folder)), s.st_size, s.st_mtime_ns) for path, s in stats]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def _loosely(path: Path | str) -> str:
    return unicodedata.normalize("NFC", str(path)).casefold()


def read_dataset(
    folder: Path, settings: DatasetSettings, listener: Listener = ignore, root: Path | None = None
) -> Dataset:
    """Decode every picture once, so that bad ones are named now. Nothing outside `root` is read."""
    if not folder.is_dir():
        raise SBAError(f"The dataset folder {folder} does not exist.")
    files = list(_files(folder))
    pictures = [path for path in files if path.suffix.lower() in images.SUFFIXES]
    texts = {_loosely(path): path for path in files if path.suffix.lower() in captions.SUFFIXES}

    examples: list[Example] = []
    linked = (path.relative_to(folder).as_posix() for path in files if path.is_dir())
    skipped = dict.fromkeys(linked, "a link to a folder, which is not followed")

    def confined(path: Path) -> Path:
        if root is not None and not Path(os.path.realpath(path)).is_relative_to(root.resolve()):
            raise SBAError(f"{path.name} is a link that leaves the allowed folders")
        return path

    def examine(path: Path) -> Example | str:
        if path.stem.lower().endswith("-masklabel"):
            return "a mask, not a picture to train on"
        stems = (path, path.with_suffix(""))
        names = (_loosely(f"{stem}{suffix}") for stem in stems for suffix in captions.SUFFIXES)
        sidecar = next((texts[name] for name in names if name in texts), None)
        try:
            caption = captions.read_caption(confined(sidecar)) if sidecar else ""
            image = images.decode(confined(path))
        except (SBAError, OSError) as error:
            return str(error)
        if min(image.size) < STEP:
            return f"too small: {image.width}x{image.height}, and each side needs {STEP} pixels"
        framing = Framing(image.size, choose_bucket(image.size, settings.resolution))
        thumbnail = framing.preview(image, _THUMBNAIL) if len(examples) < THUMBNAILS else None
        full = captions.with_trigger(caption, settings.trigger.strip())
        return Example(path, full, framing, bool(caption), thumbnail)

    pool = ThreadPoolExecutor(min(4, os.cpu_count() or 1))
    try:
        results = pool.map(examine, pictures)
        for done, (path, result) in enumerate(zip(pictures, results, strict=True), 1):
            if isinstance(result, Example):
                examples.append(result)
            else:
                skipped[path.relative_to(folder).as_posix()] = result
            listener(Progress("Checking pictures", done, len(pictures)))
    finally:
        pool.shutdown(cancel_futures=True)
    if not examples:
        raise SBAError(
            f"{folder.name} has no picture to train on. {_what_is_there(files, skipped)}"
        )
    return Dataset(tuple(examples), skipped, settings)


def _what_is_there(files: list[Path], skipped: dict[str, str]) -> str:
    if skipped:
        return " ".join(f"{name}: {reason}." for name, reason in list(skipped.items())[:5])
    kinds = Counter(path.suffix.lower() or "no extension" for path in files).most_common(5)
    found = ", ".join(f"{count} {kind}" for kind, count in kinds)
    state = f"It holds only other files ({found})." if files else "The folder is empty."
    return f"{state} Add PNG, JPEG or WebP pictures."
