"""The routes under /sba, and SBA Loader's hashes, on a real server."""

import asyncio
import hashlib
import http.client
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
import torch
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from safetensors.torch import save
from support import DATASET, random_adapter, sample

from harness.graph import Graph
from harness.inprocess import import_from_pack
from harness.server import WorkflowError
from sba_core import save_adapter
from sba_core.adapter.file import adapter_bytes

PICTURE = next(DATASET.glob("*.png")).read_bytes()


def connect(server):
    return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)


def post(server, route, body, **headers):
    (connection := connect(server)).request("POST", f"/api/sba/{route}", body, headers)
    return (answer := connection.getresponse()).status, json.loads(answer.read())


def post_files(server, *files):
    head = '--edge\r\nContent-Disposition: form-data; name="{}"; filename="file"\r\n\r\n'
    body = b"".join(head.format(quote(n, safe="")).encode() + data + b"\r\n" for n, data in files)
    kind = {"Content-Type": "multipart/form-data; boundary=edge"}
    return post(server, "upload_dataset", body + b"--edge--\r\n", **kind)


def everything(server):
    return {path for name in ("models", "input") for path in (server.base / name).rglob("*")}


def test_hashes_choose_the_file_and_follow_it(server, unet):
    folder = server.base / "models" / "sba"
    for seed, name in enumerate(("pinned", "another")):
        save_adapter(random_adapter(unet, 100 + seed), folder / f"{name}.safetensors")
    sha256 = hashlib.sha256((pinned := folder / "pinned.safetensors").read_bytes()).hexdigest()

    def result(name="pinned.safetensors"):
        graph = Graph()
        loader = graph.load_adapter(name)
        hashes = {"pinned.safetensors": {"sha256": sha256, "source": "https://example.com/a"}}
        graph.nodes[loader.id]["inputs"]["hashes"] = json.dumps(hashes)
        return server.latents(graph, sample(graph, loader[0]))[0]

    expected = result()
    assert not torch.equal(result("another.safetensors"), expected)
    moved = pinned.rename(folder / "moved.safetensors")
    (folder / "another.safetensors").rename(pinned)
    assert torch.equal(result(), expected)
    moved.unlink()
    with pytest.raises(WorkflowError, match=f"is not the one.*{sha256}.*https://example.com/a"):
        result()


def test_an_upload_that_is_no_adapter_is_refused_and_leaves_nothing(server, unet):
    before, good = everything(server), adapter_bytes(random_adapter(unet, 102))
    for route, data, message in [
        ("upload_adapter?name=a.safetensors", good[:-1], "a.safetensors is cut off"),
        ("upload_adapter?name=a.safetensors", b"", "a.safetensors is cut off"),
        ("upload_adapter?name=b", save({"x.lora_up.weight": torch.ones(1)}), "b is a LoRA"),
        ("upload_adapter?name=../a.safetensors", good, "leads outside"),
        ("upload_adapter", good, "leads outside"),
        ("upload_bundle", good, "cut off or damaged"),
        ("upload_dataset", good, "multipart"),
        ("look_up", b"[]", "JSON object"),
        ("look_up", b"{", "Expecting"),
        ("export_bundle", b'{"adapters": [{"name": "none"}]}', "no adapter named none"),
    ]:
        status, answer = post(server, route, data)
        assert status == 400 and message in answer["error"]
        assert str(server.base) not in answer["error"]
    assert everything(server) == before


@pytest.mark.parametrize("route", ["upload_adapter?name=a", "upload_bundle", "upload_dataset"])
def test_an_upload_past_the_limit_is_refused_unread(server, route):
    headers = {"Content-Length": str(10**12), "Content-Type": "multipart/form-data; boundary=a"}
    status, answer = post(server, route, b"", **headers)
    assert status == 400 and "larger than the limit" in answer["error"]


def test_an_upload_that_declares_no_length_is_counted(tmp_path, monkeypatch):
    uploads, path = import_from_pack("nodes.page.uploads"), tmp_path / "upload"
    monkeypatch.setattr(uploads, "MAX_BYTES", 10**6)

    async def receive(request):
        try:
            await uploads.receive_file(request, path)
        except ValueError as error:
            return web.Response(text=str(error))

    def send(port):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("POST", "/", (bytes(10**5) for _ in range(30)))
        return connection.getresponse().read()

    async def exchange():
        async with RawTestServer(receive) as listening:
            return await asyncio.to_thread(send, listening.port)

    with ThreadPoolExecutor() as apart:  # Playwright may hold this thread's event loop
        assert b"larger than the limit" in apart.submit(asyncio.run, exchange()).result()
    assert path.stat().st_size <= 10**6


def test_an_upload_that_breaks_off_leaves_nothing(server):
    def until(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    before, connection = everything(server), connect(server)
    connection.request("POST", "/sba/upload_adapter?name=a", b"x" * 999, {"Content-Length": "9999"})
    until(lambda: everything(server) != before)
    connection.close()
    until(lambda: everything(server) == before)


def test_a_dataset_arrives_whole_or_not_at_all(server):
    before, good = everything(server), ("set/a.png", PICTURE)
    for files, message in [
        ([good, ("set/../../a.png", b"")], "leads outside"),
        ([good, ("/a.png", b"")], "leads outside"),
        ([good, ("set/\0.png", b"")], "cannot name"),
        ([good, ("set/a.html", b"")], "not a picture or a caption"),
        ([good, ("other/a.png", b"")], "in one folder"),
        ([good, ("set/" * 40 + "a.png", b"")], "32 deep"),
        ([good, good], "Two files"),
        ([("set/a.txt", b"a")], "no picture"),
    ]:
        status, answer = post_files(server, *files)
        assert status == 400 and message in answer["error"]
    assert everything(server) == before

    folder = '10_初音 "x" 100%'
    if os.name == "nt":
        assert "cannot name" in post_files(server, (f"{folder}/a.png", PICTURE))[1]["error"]
        folder = folder.replace('"', "'")
    files = [(f"{folder}/a+b.png", PICTURE), (f"{folder}/a+b.txt", b"")]
    first, second = (post_files(server, *files)[1]["folder"] for _ in range(2))
    assert first != second and second.endswith(f"/{folder}")
    for name, data in files:
        assert (server.base / "input" / second).parent.joinpath(name).read_bytes() == data
