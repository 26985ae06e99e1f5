"""The bundle, format 1: a workflow and its adapters in one zip. See docs/file-format.md."""

import hashlib
import io
import json
import shutil
import stat
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from ..adapter.file import read_header
from ..errors import SBAError
from ..names import parts_of, portable
from ..privacy import metadata_without_paths, without_paths
from .identity import CHUNK
from .installed import SUFFIX, InstalledAdapters
from .staging import Installed, Staged, check_room, check_size, install, scratch, staged

FORMAT = 1
MANIFEST, _WORKFLOW = "sba-bundle.json", "workflow.json"
MAX_ADAPTERS, MAX_JSON = 1000, 32 * 10**6
_MAX_RATIO = 20  # weights shrink by half at best


def write_bundle(
    target: Path, workflow: Any, adapters: Sequence[Path], installed_adapters: InstalledAdapters
) -> bool:
    """Write the zip. Return whether a path had to be removed from the workflow or an adapter."""
    files = {installed_adapters.sha256(path): path for path in adapters}
    cleaned = without_paths(workflow)
    text, changed = json.dumps(cleaned, indent=2), cleaned != workflow
    _check_limits(len(files), sum(path.stat().st_size for path in files.values()), len(text))
    listed: list[dict[str, str]] = []
    with ZipFile(target, "w") as archive:
        for was, path in files.items():
            name = portable(path.stem) + SUFFIX
            if any(entry["file"].lower() == f"adapters/{name.lower()}" for entry in listed):
                name = f"{len(listed)}/{name}"
            with archive.open(_entry(f"adapters/{name}"), "w", force_zip64=True) as packed:
                sha256 = _copy_without_paths(path, packed) or was
            listed.append({"file": f"adapters/{name}", "sha256": sha256})
            text, changed = text.replace(was, sha256), changed or sha256 != was
        manifest = {"sba_bundle_format": FORMAT, "adapters": listed}
        archive.writestr(_entry(_WORKFLOW), text)
        archive.writestr(_entry(MANIFEST), json.dumps(manifest, indent=2))
    return bool(changed)


def _entry(name: str) -> ZipInfo:
    """Make a zip entry with no time or owner of ours."""
    (entry := ZipInfo(name)).external_attr = (stat.S_IFREG | 0o644) << 16
    return entry


def _copy_without_paths(path: Path, packed: IO[bytes]) -> str | None:
    """Copy an adapter without its paths. Return the copy's SHA-256 if it differs, else None."""
    metadata = read_header(path).metadata
    with path.open("rb") as file:
        if (cleaned := metadata_without_paths(metadata)) == metadata:
            shutil.copyfileobj(file, packed, CHUNK)
            return None
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        text = json.dumps({**header, "__metadata__": cleaned}).encode()
        text += b" " * (-len(text) % 8)
        chunk, digest = len(text).to_bytes(8, "little") + text, hashlib.sha256()
        while chunk:
            digest.update(chunk)
            packed.write(chunk)
            chunk = file.read(CHUNK)
    return digest.hexdigest()


def _check_limits(adapters: int = 0, size: int = 0, json_size: int = 0) -> None:
    if adapters > MAX_ADAPTERS:
        raise SBAError(f"A bundle holds at most {MAX_ADAPTERS:,} adapters.")
    if json_size > MAX_JSON:
        raise SBAError(f"A bundle's workflow is at most {MAX_JSON / 1e6:g} MB.")
    check_size("Unpacked, the bundle", size)


class _Sparing(io.FileIO):
    """A file that refuses huge reads: zipfile reads a whole directory at once, however long."""

    def read(self, size: int | None = -1, /) -> bytes:
        if (size or 0) > 2 * CHUNK:
            raise SBAError("The zip lists far more files than a bundle has.")
        return super().read(-1 if size is None else size)


@contextmanager
def _opened(path: Path) -> Iterator[ZipFile]:
    try:
        with _Sparing(path) as file, ZipFile(file) as archive:
            yield archive
    except SBAError:
        raise
    except (BadZipFile, EOFError, zlib.error, NotImplementedError, ValueError) as error:
        raise SBAError("The bundle is cut off or damaged. Download or copy it again.") from error


def _checked_entries(archive: ZipFile, packed: int) -> dict[str, ZipInfo]:
    """Check the entries, and key them from the manifest's folder, which re-zipping may add."""
    entries = {}
    for entry in archive.infolist():
        if entry.filename.endswith("/"):
            continue
        parts, name = parts_of(entry.filename), repr(entry.filename[:200])
        if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
            raise SBAError(f"The bundle holds a link, {name}, and is refused.")
        if entry.flag_bits & 1 or entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise SBAError(f"{name} is encrypted or oddly compressed. Make an ordinary zip.")
        if entry.header_offset < 0:
            raise BadZipFile
        entries[parts] = entry
    unpacked = sum(entry.file_size for entry in archive.infolist())
    _check_limits(size=unpacked)
    if unpacked > _MAX_RATIO * packed + 2 * MAX_JSON:
        raise SBAError(f"The zip unpacks to over {_MAX_RATIO} times its size, as no bundle does.")
    tops = [parts[:-1] for parts in entries if parts[-1] == MANIFEST]
    if len(tops) != 1:
        raise SBAError(f"This zip is not one bundle: it holds {len(tops)} files named {MANIFEST}.")
    depth = len(tops[0])
    return {"/".join(p[depth:]): entry for p, entry in entries.items() if p[:depth] == tops[0]}


def _needed(entries: dict[str, ZipInfo], name: str) -> ZipInfo:
    if name not in entries:
        raise SBAError(f"The bundle is incomplete: {name[:200]!r} is missing.")
    return entries[name]


def _read_json(archive: ZipFile, entry: ZipInfo) -> dict[str, Any]:
    _check_limits(json_size=entry.file_size)
    with archive.open(entry) as file:
        shutil.copyfileobj(file, data := io.BytesIO(), CHUNK)
    try:
        value = json.loads(data.getvalue(), parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise SBAError(f"The bundle's {parts_of(entry.filename)[-1]} is damaged.")
    return value


def _listed(manifest: dict[str, Any]) -> dict[str, str]:
    if (version := manifest.get("sba_bundle_format")) != FORMAT:
        raise SBAError(
            f"The bundle is in format {str(version)[:20]}, and this version reads format {FORMAT}. "
            "Update ComfyUI-SBA."
        )
    try:
        return {str(entry["file"]): str(entry["sha256"]) for entry in manifest["adapters"]}
    except (KeyError, TypeError):
        raise SBAError(f"The bundle's {MANIFEST} is damaged.") from None


def install_bundle(
    path: Path, installed_adapters: InstalledAdapters, folder: Path
) -> tuple[dict[str, Any], list[Installed]]:
    """Install the adapters, once all have been checked. Return the workflow, and them."""
    with _opened(path) as archive, ExitStack() as held:
        entries = _checked_entries(archive, path.stat().st_size)
        listed = _listed(_read_json(archive, entries[MANIFEST]))
        workflow = _read_json(archive, _needed(entries, _WORKFLOW))
        if not isinstance(workflow.get("nodes"), list):
            raise SBAError(f"The bundle's {_WORKFLOW} is not a workflow.")
        size = sum(_needed(entries, name).file_size for name in listed)
        _check_limits(adapters=len(listed), size=size)
        check_room(folder, size)
        files: list[Staged] = []
        for name, sha256 in listed.items():
            partial = held.enter_context(scratch(folder))
            with archive.open(entries[name]) as packed, partial.open("xb") as file:
                shutil.copyfileobj(packed, file, CHUNK)  # zipfile stops at the declared size
            files.append(staged(name, partial))
            if files[-1].identity.sha256 != sha256:
                raise SBAError(f"The bundle's {name[:200]!r} is not the file that it lists.")
        return workflow, install(installed_adapters, folder, files)
