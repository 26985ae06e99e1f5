"""The routes under /sba. None takes a path or a URL, only names within our folders."""

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import folder_paths
from aiohttp import web
from comfy.samplers import KSampler
from server import PromptServer

from ...sba_core.adapter.file import read_header
from ...sba_core.errors import SBAError
from ...sba_core.recipes.files import read_table
from ...sba_core.recipes.kohya import KohyaConfig, is_kohya_config
from ...sba_core.sharing import bundle
from ...sba_core.sharing.identity import CHUNK, FileIdentity, tail_of
from ...sba_core.sharing.installed import InstalledAdapters
from ...sba_core.sharing.staging import Installed, install, scratch, staged
from ...sba_core.sharing.summary import summary_of, workflow_in
from ..host import folders
from . import live, uploads
from .usage import of_job

Handler = Callable[[web.Request], Awaitable[Any]]
_installing = asyncio.Lock()  # or two uploads of one file would both be new


def _answering(handler: Handler) -> Handler:
    """Wrap a handler that returns JSON's content or a response. A refusal becomes `error`."""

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
    """Read a request's adapters: each one's name, and what the workflow has recorded for it."""
    if not isinstance(uses, list) or not all(isinstance(use, dict) for use in uses):
        raise SBAError("adapters must be a list of objects.")
    if len(uses) > bundle.MAX_ADAPTERS:
        raise SBAError(f"A workflow uses at most {bundle.MAX_ADAPTERS:,} adapters.")
    return [(str(use.get("name")), use.get("recorded")) for use in uses]


def _find(installed_adapters: InstalledAdapters, name: str, recorded: Any) -> Path:
    return installed_adapters.find(name, None if recorded is None else FileIdentity.read(recorded))


async def _body(request: web.Request) -> dict[str, Any]:
    if not isinstance(body := await request.json(), dict):
        raise SBAError("The request must be a JSON object.")
    return body


async def look_up(request: web.Request) -> Any:
    wanted = _wanted((await _body(request)).get("adapters"))
    installed_adapters = folders.installed_adapters()

    def describe(name: str, recorded: Any) -> dict[str, Any]:
        try:
            summary = summary_of(path := _find(installed_adapters, name, recorded))
        except SBAError as error:
            # Another file has the name, and the user may prefer it.
            replaceable = bool(recorded and installed_adapters.named(name))
            return {"error": str(error), "replaceable": replaceable}
        identity = {"sha256": installed_adapters.sha256(path), "tail": tail_of(path)}
        return {"name": installed_adapters.name_of(path), "identity": identity, **summary}

    return await asyncio.to_thread(lambda: [describe(*use) for use in wanted])


async def embedded_workflow(request: web.Request) -> Any:
    (use,) = _wanted([await _body(request)])
    header = await asyncio.to_thread(lambda: read_header(_find(folders.installed_adapters(), *use)))
    return {"text": workflow_in(header.metadata)}


def _listed(installed: list[Installed]) -> list[dict[str, Any]]:
    return [adapter._asdict() for adapter in installed]


async def upload_adapter(request: web.Request) -> Any:
    with scratch(home := folders.installed()) as path:
        await uploads.receive_file(request, path)
        file = await asyncio.to_thread(staged, request.query.get("name", ""), path)
        async with _installing:
            installed = await asyncio.to_thread(install, folders.installed_adapters(), home, [file])
            return _listed(installed)[0]


async def upload_bundle(request: web.Request) -> Any:
    with scratch(home := folders.installed()) as path:
        await uploads.receive_file(request, path)
        async with _installing:
            job = asyncio.to_thread(bundle.install_bundle, path, folders.installed_adapters(), home)
            workflow, installed = await job
    return {"workflow": workflow, "adapters": _listed(installed)}


async def export_bundle(request: web.Request) -> Any:
    body, installed_adapters = await _body(request), folders.installed_adapters()
    wanted = _wanted(body.get("adapters"))
    with scratch(Path(folder_paths.get_temp_directory())) as path:
        paths = await asyncio.to_thread(lambda: [_find(installed_adapters, *use) for use in wanted])
        cleaned = await asyncio.to_thread(
            bundle.write_bundle, path, body.get("workflow"), paths, installed_adapters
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


def _translated(path: Path) -> dict[str, Any]:
    if not is_kohya_config(table := read_table(path)):
        raise SBAError("It is no training config of kohya's sd-scripts or of the kohya_ss GUI.")
    config = KohyaConfig(table, KSampler.SAMPLERS)
    if config.prompt_file:  # no path in an upload is ever opened
        config.leave_out("sample_prompts", "Paste that file's lines into preview_prompts")
    name = config.take_text("output_name")
    return {
        "settings": config.settings | ({"name": name} if name else {}),
        "unused": config.report(),
    }


async def translate_config(request: web.Request) -> Any:
    with scratch(Path(folder_paths.get_temp_directory())) as path:
        await uploads.receive_file(request, path)
        return await asyncio.to_thread(_translated, path)


async def limits(_: web.Request) -> Any:
    return uploads.LIMITS


async def runs(_: web.Request) -> Any:
    return list(live.runs.values())


async def usage(request: web.Request) -> Any:
    return of_job(str((await _body(request)).get("job")))


def register_routes() -> None:
    routes = PromptServer.instance.routes
    reading: list[Handler] = [limits, runs]
    posted: list[Handler] = [look_up, embedded_workflow, export_bundle, usage, translate_config]
    for handler in (*reading, *posted, upload_adapter, upload_bundle, upload_dataset):
        method = "GET" if handler in reading else "POST"
        routes.route(method, f"/sba/{handler.__name__}")(_answering(handler))
