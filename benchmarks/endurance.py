"""Watch a ComfyUI server's memory through a long run, and through runs that end in each way.

python -m benchmarks.endurance [--steps 5000]
"""

import argparse
import json
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import psutil

from harness.checkpoints import NARROW_UNET, write_checkpoint
from harness.graph import Graph
from harness.server import Server, WorkflowError, running_server


def resident(server: Server) -> str:
    return f"{psutil.Process(server.process.pid).memory_info().rss / 1e6:.0f} MB"


def long_run(server: Server, steps: int) -> None:
    graph = Graph()
    node = graph.train(graph.dataset(trigger="sunset"), "long", steps=steps)
    marks = [steps * percent // 100 for percent in (2, 20, 40, 60, 80, 98)]
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(server.run, graph)
        while not job.done():
            reached = re.findall(rf"(\d+)/{steps}", server.log()[-2000:])
            if marks and reached and int(reached[-1]) >= marks[0]:
                print(f"Step {marks.pop(0)}: {resident(server)}", flush=True)
            time.sleep(0.5)
    print(job.result()[node.id]["text"][0], flush=True)


def endings(server: Server, checkpoint: str) -> None:
    """The first round loads and caches all that the others need, and so sets the baseline."""
    seeds = count()
    for label, event, expected, times in [
        ("Baseline", "", "finished", 1),
        ("Finished", "", "finished", 3),
        ("Cancelled", "interrupt", "cancelled", 3),
        ("Failed", "nan", "no longer a number", 3),
    ]:
        for _ in range(times):
            if event:
                server.probe("InBackward", event=event, step=2)
            graph = Graph(checkpoint)
            dataset = graph.dataset(resolution=64)
            graph.train(dataset, "ended", steps=3, seed=next(seeds), checkpointing="on")
            try:
                server.run(graph)
                ended = "finished"
            except WorkflowError as error:
                ended = str(error)
            if expected not in ended:
                raise RuntimeError(f"A run that should have ended with {expected!r}: {ended}")
        graph = Graph(checkpoint)
        node = graph.add("Census", model=graph.model)
        tensors, _ = json.loads(server.run(graph)[node.id]["text"][0])
        print(f"{label} x{times}: {tensors / 1e6:.1f} MB of tensors, {resident(server)} resident")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--endings", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    # With this cache, ComfyUI itself keeps only the outputs of the latest workflow.
    with (
        tempfile.TemporaryDirectory() as base,
        running_server(Path(base), "--cache-classic", probes=True) as server,
    ):
        long_run(server, args.steps)
        if args.endings:
            file = server.base / "models/checkpoints/random.safetensors"
            write_checkpoint(file, NARROW_UNET)
            endings(server, file.name)


if __name__ == "__main__":
    main()
