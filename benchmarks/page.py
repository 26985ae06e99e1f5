"""Times the page in Chromium: python -m benchmarks.page"""

import argparse
import hashlib
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from playwright.sync_api import Browser
from safetensors.torch import save

from harness.graph import Graph
from harness.page import Tab, chromium
from harness.server import Server, WorkflowError, running_server
from sba_core.sharing.identity import tail_of
from sba_core.training.state_file import read_run_header, read_state, state_bytes

_STATE = "document.querySelector('.sba-state').textContent"
_FRAMES = """async () => {
    const { ds } = app.canvas, gaps = [];
    for (let frame = 0, last; frame < 240; frame++) {
        ds.offset[0] = 150 * Math.sin(frame / 20);
        ds.scale = 0.85 + 0.15 * Math.cos(frame / 15);
        app.canvas.setDirty(true, true);
        const now = await new Promise(requestAnimationFrame);
        if (last) gaps.push(now - last);
        last = now;
    }
    return gaps;
}"""


def _timed(label: str, job: Callable[[], Any], repeats: int = 1) -> None:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        job()
        times.append(time.perf_counter() - started)
    print(f"{label}: {statistics.median(times):.3f} s", flush=True)


def _train_briefly(tab: Tab, past: int) -> None:
    job = tab.queue()
    shown = "document.querySelector('.sba-figures b')?.textContent.replaceAll(',', '')"
    tab.wait(f"{_STATE} === 'Training' && parseInt({shown}) > {past}", seconds=300)
    tab.server.request("/interrupt", {})
    try:
        tab.server.wait(job)
    except WorkflowError:
        tab.page.wait_for_timeout(2000)


def _pan_and_zoom(label: str, tab: Tab) -> None:
    gaps = tab.page.evaluate(_FRAMES)
    mean, slow = statistics.fmean(gaps), statistics.quantiles(gaps, n=20)[-1]
    print(f"{label}: {mean:.1f} ms a frame, 95% within {slow:.1f}", flush=True)


def curves(browser: Browser, server: Server) -> None:
    """The long run is a real one, resumed from a state whose losses were made up."""
    for vue in (False, True):
        tab, graph, name = Tab(browser, server, vue), Graph(), "vue" if vue else "canvas"
        graph.train(graph.dataset(), name, steps=200_000)
        tab.build(graph)
        _pan_and_zoom(f"{name}, no run", tab)
        _train_briefly(tab, 100)
        _pan_and_zoom(f"{name}, 100 steps", tab)
        path = max((server.base / "output").glob(f"sba/{name}_*/*.sba-run"), key=os.path.getmtime)
        losses = torch.rand(100_000) ** 4 * torch.linspace(1, 0.5, 100_000)
        state = read_state(path) | {"trainer.losses": losses}
        path.write_bytes(state_bytes(replace(read_run_header(path), step=len(losses)), state))
        _train_briefly(tab, len(losses))
        _pan_and_zoom(f"{name}, 100,000 steps", tab)
        print(f"Its message: {len(json.dumps(server.request('/sba/runs')[-1])):,} bytes")
        tab.context.close()


def _adapter_bytes() -> bytes:
    """As large as SDXL's, and with as many tensors."""
    shapes = {"lora_A": (16, 1280), "lora_B": (1280, 16), "basis_bank": (4, 16, 16)}
    shapes |= {"gate.weight": (4, 2560), "gate.bias": (4,)}
    tensors = {f"{n}.sba.{k}": torch.rand(size) for n in range(584) for k, size in shapes.items()}
    return save(tensors, {"sba_format": "1"})


def _fill(folder: Path, data: bytes, count: int) -> None:
    """Sparse files of the adapter's size, with its header and different last bytes."""
    header = data[: 8 + int.from_bytes(data[:8], "little")]
    for number in range(count):
        with (folder / f"{number:05}.safetensors").open("wb") as file:
            file.write(header)
            file.seek(len(data) - 8)
            file.write(number.to_bytes(8, "little"))


def sharing(browser: Browser, server: Server, others: int, scratch: Path) -> None:
    folder, data = server.base / "models" / "sba", _adapter_bytes()
    print(f"An adapter of {len(data) / 1e6:.0f} MB among {others:,} others")
    _fill(folder, data, others)
    (dropped := scratch / f"zz_{others}.safetensors").write_bytes(data)
    tab, card = Tab(browser, server), "document.querySelector('.sba-card')?.textContent"
    _timed("  Loading the page", tab.reload, 3)

    def drop(path: Path) -> None:
        tab.command("Comfy.NewBlankWorkflow")
        tab.wait(f"!{card}")
        _timed(f"  Dropping {path.suffix}", lambda: arrive(path))
        tab.page.wait_for_timeout(2500)  # until the file is old enough for its hash to be kept

    def arrive(path: Path) -> None:
        tab.drop(path)
        tab.wait(f"{card}?.includes('Rank')")

    def export() -> None:
        with tab.page.expect_download() as download:
            tab.command("SBA.ExportBundle")
        download.value.save_as(scratch / "a.sba.zip")

    def queue() -> None:
        """The page's look-up and the server's check. The missing strength stops it there."""
        (loader,) = tab.prompt().values()
        graph = Graph()
        node = graph.add("SBALoader", model=graph.model, **loader["inputs"])
        graph.add("SBASave", adapter=node[1], name="unused")
        del graph.nodes[node.id]["inputs"]["strength"]
        with suppress(WorkflowError):
            server.queue(graph)

    def look_up(identity: dict[str, str]) -> None:
        server.request("/sba/look_up", {"adapters": [{"name": "old", "recorded": identity}]})

    drop(dropped)
    _timed("  Queueing", queue, 9)
    _timed("  Exporting a bundle", export)
    (folder / dropped.name).unlink()
    drop(scratch / "a.sba.zip")
    (folder / dropped.name).rename(folder / f"zz_{others}_moved.safetensors")
    identity = {"sha256": hashlib.sha256(data).hexdigest(), "tail": tail_of(dropped)}
    _timed("  Finding it renamed", lambda: look_up(identity))
    _timed("  Learning that one is missing", lambda: look_up({**identity, "tail": "0"}), 3)
    tab.context.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--others", type=int, nargs="*", default=[0, 1000, 10_000])
    parser.add_argument("--curves", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as name,
        running_server(base := Path(name, "comfyui")) as server,
        chromium() as browser,
    ):
        for others in args.others:
            sharing(browser, server, others, base.parent)
        for path in (base / "models" / "sba").iterdir():
            path.unlink()
        if args.curves:
            curves(browser, server)


if __name__ == "__main__":
    main()
