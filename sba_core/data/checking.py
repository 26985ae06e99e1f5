"""Decoding each picture once before training, and remembering what was found."""

import json
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from blake3 import blake3

from ..errors import SBAError
from ..prefetch import prefetch_map
from ..progress import Listener
from . import images
from .cache import DiskCache, key_of
from .listing import File, is_settled, stamp_of

_LOOK = (12, 12)


class Facts(NamedTuple):
    digest: str  # of the file's bytes
    width: int  # upright
    height: int
    orientation: int
    transparent: bool
    black: bool  # so, as a mask, it leaves nothing
    look: str  # a few RGB pixels in hex, to find duplicates by


def content_digest(file: BinaryIO) -> str:
    digest = blake3()
    for block in iter(partial(file.read, 1 << 18), b""):
        digest.update(block)
    file.seek(0)
    return digest.hexdigest(20)


def _examine(file: BinaryIO, digest: str) -> Facts:
    picture = images.decode(file, _LOOK, crop=False)
    transparent = picture.alpha is not None and min(picture.alpha.tobytes()) < 255
    black, look = max(picture.on("black").tobytes()) < 2, picture.on("white").tobytes().hex()
    size, orientation = picture.original, picture.orientation
    return Facts(digest, *size, orientation, transparent=transparent, black=black, look=look)


def check(
    folder: Path, files: Sequence[File], cache: DiskCache, listener: Listener
) -> dict[str, Facts | str]:
    """Return, by name, each file's facts or why it cannot be read.

    A file whose stamp is known is not opened, and one whose bytes are known is not decoded.
    """
    key, started = key_of("facts", str(folder.resolve())), time.time_ns()
    remembered = [(tuple(s), Facts(*facts)) for s, facts in json.loads(cache.get(key) or "[]")]
    by_stamp, by_digest = dict(remembered), {facts.digest: facts for _, facts in remembered}
    # A file written just now could change again without its stamp changing.
    stamps = {
        file.name: (*stamp, file.name) if stamp and is_settled(stamp, started) else ()
        for file in files
        for stamp in [stamp_of(file.path)]
    }
    found: dict[str, Facts | str] = {
        name: by_stamp[stamp] for name, stamp in stamps.items() if stamp and stamp in by_stamp
    }

    def read(file: File) -> Facts | str:
        try:
            with file.open(images.MAX_BYTES) as opened:
                digest = content_digest(opened)
                return by_digest.get(digest) or _examine(opened, digest)
        except images.NoMemoryError:
            raise
        except SBAError as error:
            return str(error)

    def note(file: File, facts: Facts | str) -> None:
        found[file.name] = facts

    try:
        with images.refusing_truncation():
            unknown = [file for file in files if file.name not in found]
            prefetch_map("Checking pictures", unknown, prepare=read, finish=note, listener=listener)
    finally:  # a cancelled check keeps its work
        good = {name: facts for name, facts in found.items() if isinstance(facts, Facts)}
        if any(by_stamp.get(stamps[name]) != facts for name, facts in good.items()):
            cache.put(key, json.dumps([(stamps[name], good[name]) for name in good]).encode())
    return found
