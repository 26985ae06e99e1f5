"""Time each feature through its node, on a running server, and through the command, from cold.

python -m benchmarks.features [--sizes small large full] [--rounds 3]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from harness.checkpoints import SDXL_UNET, write_checkpoint
from harness.environment import ROOT
from harness.graph import MINIATURE, Graph
from harness.server import Server, running_server

from .datasets import write_photos
from .report import table

_STEP = re.compile(r"at ([\d.]+) s each")


class Size(NamedTuple):
    model: str
    photos: int
    resolution: int
    rank: int
    steps: int
    sampler_steps: int
    words: int  # of the prompt


SIZES = {
    "small": Size(MINIATURE, 30, 192, 16, 150, 20, 10),
    "large": Size(MINIATURE, 300, 192, 160, 30, 20, 100),
    "full": Size("random.safetensors", 2, 320, 16, 9, 2, 10),
}
Timing = tuple[str, float]  # a feature, and its seconds


def _sba(*words: Any, **options: Any) -> str:
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    line = [sys.executable, "-m", "sba_core", *map(str, [*words, *flags])]
    return subprocess.run(line, capture_output=True, text=True, check=True).stdout


def _timed(feature: str, job: Any, *given: Any, **options: Any) -> Iterator[Timing]:
    started, said = time.perf_counter(), str(job(*given, **options))
    yield feature, time.perf_counter() - started
    if step := _STEP.search(said):
        yield "A training step", float(step[1])


def _by_command(size: Size, model: Path, folder: Path, dtype: str) -> Iterator[Timing]:
    with tempfile.TemporaryDirectory() as name:
        adapter, prompt = Path(name, "a.safetensors"), "red circle " * (size.words // 2)
        on, side = {"model": model, "dtype": dtype}, size.resolution
        yield from _timed(
            "Checking the dataset",
            _sba,
            "dataset",
            folder,
            resolution=side,
            sheet=Path(name, "sheet.png"),
        )
        how = {"resolution": side, "rank": size.rank, "steps": size.steps}
        yield from _timed("Training", _sba, "train", **on, **how, dataset=folder, output=adapter)
        yield from _timed("Inspecting", _sba, "inspect", adapter, **on, prompt=prompt)
        how = {"width": side, "height": side, "steps": size.sampler_steps}
        picture = {"adapter": adapter, "prompt": prompt, "output": Path(name, "a.png")}
        yield from _timed("Sampling", _sba, "sample", **on, **how, **picture)
        if size.model == MINIATURE:  # at full size it takes 310 UNet calls
            lora = {"prompt": prompt, "output": Path(name, "lora.safetensors")}
            yield from _timed("Exporting a LoRA", _sba, "export-lora", adapter, **on, **lora)


def _by_node(size: Size, server: Server, folder: Path, dtype: str) -> Iterator[Timing]:
    """Each workflow adds to the last, so that ComfyUI's cache leaves only the new node to run."""
    graph, prompt = Graph(size.model, dtype=dtype), "red circle " * (size.words // 2)
    new = graph.add(
        "SBAInject",
        model=graph.model,
        rank=size.rank,
        num_bases=4,
        seed=0,
        inject_into_ffn=False,
        inject_into_resnet=False,
    )
    graph.add("SBASave", adapter=new[0], name="new")
    server.run(graph)  # loads the model
    dataset = graph.dataset(folder.name, resolution=size.resolution)
    yield from _timed("Checking the dataset", server.run, graph)
    trained = graph.train(dataset, "timed", adapter=new[0], steps=size.steps)
    yield from _timed("Training", server.run, graph)
    links = {"model": graph.model, "clip": graph.clip, "adapter": trained[1], "prompt": prompt}
    inspecting = graph.add("SBAInspect", **links)
    yield from _timed("Inspecting", lambda: server.run(graph)[inspecting.id])
    picture = graph.picture(
        graph.sample(trained[0], prompt, size.resolution, steps=size.sampler_steps)
    )
    yield from _timed("Sampling", lambda: server.run(graph)[picture.id])
    if size.model == MINIATURE:
        exporting = graph.add("SBAExportLoRA", name="timed", **links)
        yield from _timed("Exporting a LoRA", lambda: server.run(graph)[exporting.id])
    server.request("/free", {"unload_models": True, "free_memory": True})


def measure(name: str, server: Server, rounds: int) -> list[list[str]]:
    """The two take turns. The first round of each fills its cache, and later ones find it warm."""
    size, times = SIZES[name], defaultdict(list)
    write_photos(folder := server.base / "input" / name, size.photos, (1000, 750))
    model, dtype = ROOT / MINIATURE, "fp32"
    if size.model != MINIATURE:
        model, dtype = server.base / "models" / "checkpoints" / size.model, "bf16"
        write_checkpoint(model, SDXL_UNET)
    for _ in range(rounds):
        ways = _by_node(size, server, folder, dtype), _by_command(size, model, folder, dtype)
        for column, way in enumerate(ways):
            for feature, seconds in way:
                print(name, feature, ("node", "command")[column], f"{seconds:.3g}", file=sys.stderr)
                times[feature, column].append(seconds)
    features = dict.fromkeys(feature for feature, _ in times)
    return [[name, f, *(f"{median(times[f, column]):.3g}" for column in (0, 1))] for f in features]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as base,
        running_server(Path(base), "--use-pytorch-cross-attention") as server,
    ):
        os.environ["SBA_CACHE_DIR"] = str(Path(base, "cache"))
        print(
            "ComfyUI loaded the pack in",
            *re.findall(r"([\d.]+ seconds):.*ComfyUI-SBA", server.log()),
        )
        helps = (seconds for _ in range(5) for _, seconds in _timed("", _sba, "train", "--help"))
        print(f"sba train --help takes {median(helps):.2f} s")
        rows = [row for name in args.sizes for row in measure(name, server, args.rounds)]
    print(table(["Size", "Feature", "Node, s", "Command, s"], rows))


if __name__ == "__main__":
    main()
