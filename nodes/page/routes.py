"""The routes under /sba. None takes a path or a URL, only names within our folders."""

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import folder_paths
from aiohttp import web
from server import PromptServer

from ...sba_core.adapter.file import read_header
from ...sba_core.errors import SBAError
from ...sba_core.sharing import bundle
from ...sba_core.sharing.card import card_of, workflow_in
from ...sba_core.sharing.identity import CHUNK, FileIdentity, tail_of
from ...sba_core.sharing.library import Library
from ...sba_core.sharing.staging import Installed, install, scratch, staged
from ..host import folders
from . import live, uploads

Handler = Callable[[web.Request], Awaitable[Any]]
_installing = asyncio.Lock()  # or two uploads of one file would both be new


def _answering(handler: Handler) -> Handler:
    """A handler returns JSON's content or a response. What it refuses becomes `error`."""

    @functools.wraps(handler)
    async def answer(request: web.Request) -> web.StreamResponse:
        try:
            result = await handler(request)
        except ValueError as error:  # ours, and those of a malformed request
            return web.json_response({"error": str(error)}, status=400)
        except OSError as error:
            text = f"ComfyUI could not read or write the file: {error.strerror or error}."
            return web.json_response({"error": text}, status=500)
        return result if isinstance(result, web.StreamResponse) else web.json_response(result)

    return answer


def _wanted(uses: Any) -> list[tuple[str, Any]]:
    """Each is a name, and what the workflow has recorded for it."""
    if not isinstance(uses, list) or not all(isinstance(use, dict) for use in uses):
        raise SBAError("adapters must be a list of objects.")
    if len(uses) > bundle.MAX_ADAPTERS:
        raise SBAError(f"A workflow uses at most {bundle.MAX_ADAPTERS:,} adapters.")
    return [(str(use.get("name")), use.get("recorded")) for use in uses]


def _find(library: Library, name: str, recorded: Any) -> Path:
    return library.find(name, None if recorded is None else FileIdentity.read(recorded))


async def _body(request: web.Request) -> dict[str, Any]:
    if not isinstance(body := await request.json(), dict):
        raise SBAError("The request must be a JSON object.")
    return body


async def look_up(request: web.Request) -> Any:
    wanted, library = _wanted((await _body(request)).get("adapters")), folders.library()

    def describe(name: str, recorded: Any) -> dict[str, Any]:
        try:
            card = card_of(path := _find(library, name, recorded))
        except SBAError as error:
            # Another file has the name, and the user may prefer it.
            return {"error": str(error), "replaceable": bool(recorded and library.named(name))}
        identity = {"sha256": library.sha256(path), "tail": tail_of(path)}
        return {"name": library.name_of(path), "identity": identity, **card}

    return await asyncio.to_thread(lambda: [describe(*use) for use in wanted])


async def embedded_workflow(request: web.Request) -> Any:
    (use,) = _wanted([await _body(request)])
    header = await asyncio.to_thread(lambda: read_header(_find(folders.library(), *use)))
    return {"text": workflow_in(header.metadata)}


def _listed(installed: list[Installed]) -> list[dict[str, Any]]:
    return [adapter._asdict() for adapter in installed]


async def upload_adapter(request: web.Request) -> Any:
    with scratch(home := folders.installed()) as path:
        await uploads.receive_file(request, path)
        file = await asyncio.to_thread(staged, request.query.get("name", ""), path)
        async with _installing:
            return _listed(await asyncio.to_thread(install, folders.library(), home, [file]))[0]


async def upload_bundle(request: web.Request) -> Any:
    with scratch(home := folders.installed()) as path:
        await uploads.receive_file(request, path)
        async with _installing:
            job = asyncio.to_thread(bundle.install_bundle, path, folders.library(), home)
            workflow, installed = await job
    return {"workflow": workflow, "adapters": _listed(installed)}


async def export_bundle(request: web.Request) -> Any:
    body, library = await _body(request), folders.library()
    wanted = _wanted(body.get("adapters"))
    with scratch(Path(folder_paths.get_temp_directory())) as path:
        paths = await asyncio.to_thread(lambda: [_find(library, *use) for use in wanted])
        cleaned = await asyncio.to_thread(
            bundle.write_bundle, path, body.get("workflow"), paths, library
        )
        response = web.StreamResponse(headers={"SBA-Paths-Removed": json.dumps(cleaned)})
        response.content_type, response.content_length = "application/zip", path.stat().st_size
        await response.prepare(request)
        with path.open("rb") as file:
            while chunk := await asyncio.to_thread(file.read, CHUNK):
                await response.write(chunk)
    return response


async def upload_dataset(request: web.Request) -> Any:
    home = Path(folder_paths.get_input_directory())
    return {"folder": await uploads.receive_dataset(request, home)}


async def limits(_: web.Request) -> Any:
    return uploads.LIMITS


async def runs(_: web.Request) -> Any:
    return list(live.runs.values())


def register_routes() -> None:
    routes = PromptServer.instance.routes
    reading: list[Handler] = [limits, runs]
    posted: list[Handler] = [look_up, embedded_workflow, export_bundle]
    for handler in (*reading, *posted, upload_adapter, upload_bundle, upload_dataset):
        method = "GET" if handler in reading else "POST"
        routes.route(method, f"/sba/{handler.__name__}")(_answering(handler))
