"""A ComfyUI server on 127.0.0.1 with this pack installed, driven through its HTTP API."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import load

from . import simulated_card
from .environment import comfyui_folder, copy_pack
from .graph import Graph
from .simulated_card import Model

_START_SECONDS = 180
_DEAD_WORKER = "(prompt_worker):"  # the server still answers, but runs nothing
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class WorkflowError(Exception):
    """ComfyUI refused the workflow, or it failed or was cancelled."""


@dataclass
class Server:
    base: Path  # holds its models, input and output folders
    url: str
    process: subprocess.Popen[bytes]
    _last: dict[str, Any] = field(default_factory=dict)  # the nodes that were last queued

    def log(self) -> str:
        return (self.base / "server.log").read_text(encoding="utf-8", errors="replace")

    def request(self, route: str, body: Any = None) -> Any:
        """GET, or POST `body` as JSON."""
        if self.process.poll() is not None:
            raise RuntimeError(f"ComfyUI has stopped:\n{self.log()[-4000:]}")
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + route, data, {"Content-Type": "application/json"}
        )
        with _DIRECT.open(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    def queue(self, graph: Graph, **extra: Any) -> str:
        try:
            answer = self.request("/prompt", {"prompt": graph.nodes, **extra})
        except urllib.error.HTTPError as error:
            raise WorkflowError(error.read().decode()) from None
        if answer["node_errors"]:
            raise WorkflowError(json.dumps(answer["node_errors"]))
        self._last = graph.nodes
        return str(answer["prompt_id"])

    def wait(self, job: str) -> dict[str, Any]:
        """What each node showed, by node id."""
        pause = 0.01
        while not (history := self.request(f"/history/{job}")):
            if _DEAD_WORKER in (log := self.log()):
                raise RuntimeError(f"ComfyUI's queue has stopped:\n{log[-4000:]}")
            time.sleep(pause := min(1.2 * pause, 0.1))
        for event, details in history[job]["status"]["messages"]:
            if event == "execution_error":
                raise WorkflowError(f"{details['node_type']}: {details['exception_message']}")
            if event == "execution_interrupted":
                raise WorkflowError(f"{details['node_type']}: cancelled")
        return dict(history[job]["outputs"])

    def run(self, graph: Graph, **extra: Any) -> dict[str, Any]:
        return self.wait(self.queue(graph, **extra))

    def free(self, everything: bool = False) -> None:
        """Unload Models, or with `everything` also drop the cached outputs, as the page does."""
        self.request("/free", {"unload_models": True, "free_memory": everything})
        # ComfyUI acts on that between two jobs, so it is done before any job after this one.
        self._aside("PreviewAny", source="")

    def probe(self, name: str, **inputs: Any) -> Any:
        """Run one of the probes' nodes, and return the JSON that it shows, if any."""
        shown = self._aside(name, **inputs)
        return shown and json.loads(shown["text"][0])

    def _aside(self, name: str, **inputs: Any) -> Any:
        """Run one node inside the last workflow, whose models ComfyUI would otherwise forget."""
        nodes = self._last | {"aside": {"class_type": name, "inputs": inputs}}
        job = self.request("/prompt", {"prompt": nodes, "partial_execution_targets": ["aside"]})
        return self.wait(job["prompt_id"]).get("aside")

    def latents(self, graph: Graph, *links: list[Any]) -> list[torch.Tensor]:
        """Run the workflow, and return what these links carry."""
        nodes = [graph.add("SaveLatent", samples=link, filename_prefix="latent") for link in links]
        shown = self.run(graph)
        files = (self.file(shown[node.id]["latents"][0]) for node in nodes)
        return [load(file.read_bytes())["latent_tensor"] for file in files]

    def file(self, entry: dict[str, str]) -> Path:
        return self.base / entry["type"] / entry["subfolder"] / entry["filename"]

    def picture(self, shown: dict[str, Any]) -> Image.Image:
        with Image.open(self.file(shown["images"][0])) as image:
            return image.convert("RGB")


@contextmanager
def running_server(
    base: Path, *flags: str, probes: bool = False, simulated: Model | None = None
) -> Iterator[Server]:
    """Start ComfyUI with `base` as its only folder, so that a user's own files stay untouched.

    It runs on the `simulated` card, or else on whichever device this process has.
    """
    if simulated_card.installed:
        simulated = simulated or simulated_card.installed.model
    launcher = [*simulated.launcher(), "--cuda-malloc-async"] if simulated else [sys.executable]
    copy_pack(base / "custom_nodes" / "ComfyUI-SBA")
    if probes:
        for pack in Path(__file__).with_name("probes").glob("[!_]*.py"):
            shutil.copy(pack, base / "custom_nodes" / f"probe_{pack.name}")
    for name in ("input", "models/checkpoints", "models/sba"):
        (base / name).mkdir(parents=True, exist_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        *(*launcher, str(comfyui_folder() / "main.py"), "--base-directory", str(base)),
        *("--listen", "127.0.0.1", "--port", str(port), "--database-url", "sqlite:///:memory:"),
        *("--disable-api-nodes", "--disable-auto-launch", *flags),
        # extra_model_paths.yaml may name a user's other packs.
        *("--disable-all-custom-nodes", "--whitelist-custom-nodes"),
        *(pack.name for pack in (base / "custom_nodes").iterdir()),
        *(() if simulated or torch.accelerator.is_available() else ("--cpu",)),
    ]
    env = {name: value for name, value in os.environ.items() if name != "SBA_CACHE_DIR"}
    with (base / "server.log").open("wb") as log:
        process = subprocess.Popen(command, cwd=base, env=env, stdout=log, stderr=subprocess.STDOUT)
    try:
        server = Server(base, f"http://127.0.0.1:{port}", process)
        deadline = time.monotonic() + _START_SECONDS
        while True:
            try:
                nodes = server.request("/object_info/SBATrain")
                break
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        if not nodes:
            raise RuntimeError(f"ComfyUI did not load the pack:\n{server.log()[-4000:]}")
        yield server
    finally:
        process.kill()
        process.wait()
