"""Streaming a request to the disk. This escapes ComfyUI's upload limit, so bytes are counted."""

import asyncio
import re
from collections.abc import AsyncIterator
from pathlib import Path
from urllib.parse import unquote

from aiohttp import BodyPartReader, web

from ...sba_core.data import images
from ...sba_core.data.layout import CAPTION_LIKE
from ...sba_core.data.listing import MAX_DEPTH, MAX_FILES, suffix_of
from ...sba_core.errors import SBAError
from ...sba_core.files import BRIEFLY, move
from ...sba_core.names import unchanged
from ...sba_core.sharing.identity import CHUNK
from ...sba_core.sharing.staging import MAX_BYTES, check_room, check_size, scratch

MAX_DATASET_BYTES = 200 * 10**9
_TABLES_AND_CONFIGS = ".jsonl", ".csv", ".parquet", ".json", ".toml"
# Pictures and captions that cannot be read come too, so that the preflight can name them.
DATASET_ENDINGS = (*images.SUFFIXES, *images.UNREAD, *CAPTION_LIKE, *_TABLES_AND_CONFIGS)
LIMITS = {
    "bytes": MAX_BYTES,
    "dataset_bytes": MAX_DATASET_BYTES,
    "dataset_files": MAX_FILES,
    "dataset_endings": DATASET_ENDINGS,
}


class _Counted:
    def __init__(self, request: web.Request, folder: Path, limit: int) -> None:
        """Refuse a request that declares too great a length, before any of it is read."""
        self._limit, self._size = limit, 0
        check_size("The upload", request.content_length or 0, limit)
        check_room(folder, request.content_length or 0)

    async def write(self, chunks: AsyncIterator[bytes], path: Path) -> None:
        with path.open("xb") as file:
            async for chunk in chunks:
                self._size += len(chunk)
                check_size("The upload", self._size, self._limit)
                await asyncio.to_thread(file.write, chunk)


async def receive_file(request: web.Request, path: Path) -> None:
    await _Counted(request, path.parent, MAX_BYTES).write(request.content.iter_chunked(CHUNK), path)


async def _chunks(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        yield await part.read_chunk(CHUNK)


async def receive_dataset(request: web.Request, home: Path) -> str:
    """Save an uploaded dataset. Each part is a file, named by its percent-encoded path.

    The folder goes inside a new, numbered one, and so keeps its name, which may be a caption.
    """
    if request.content_type != "multipart/form-data":
        raise SBAError("A dataset is sent as multipart/form-data.")
    with scratch(home) as staging:
        counted = _Counted(request, home, MAX_DATASET_BYTES)
        tops, files, pictures = set(), 0, 0
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader):
                raise SBAError("Each part of a dataset's upload must be one file.")
            name = unchanged(unquote(part.name or ""))
            tops.add(name.parts[0])
            files += 1
            if suffix_of(name.name) in images.SUFFIXES:
                pictures += 1
            _check_member(name, files, len(tops))
            try:
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                await counted.write(_chunks(part), staging / name)
            except FileExistsError:
                raise SBAError(f"Two files are named {name.as_posix()}. Rename one.") from None
        if not pictures:
            raise SBAError("There is no picture here. Drop pictures together with their captions.")
        taken = [int(m[1]) for p in home.iterdir() if (m := re.fullmatch(r"sba_(\d+)", p.name))]
        target = home / f"sba_{max(taken, default=0) + 1:05}"
        move(staging, target, BRIEFLY)  # the whole server waits meanwhile
        return f"{target.name}/{tops.pop()}"


def _check_member(name: Path, files: int, tops: int) -> None:
    if files > MAX_FILES:
        raise SBAError(f"A dataset holds at most {MAX_FILES:,} files.")
    if tops > 1 or not 1 < len(name.parts) <= MAX_DEPTH + 2:
        raise SBAError(f"A dataset's files lie in one folder, at most {MAX_DEPTH} deep.")
    if not name.name.lower().endswith(DATASET_ENDINGS):
        raise SBAError(f"{name.as_posix()[:200]} is not a picture or a caption.")
