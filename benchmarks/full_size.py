"""Train and sample once at SDXL's full size on a real ComfyUI server, with random weights.

python -m benchmarks.full_size PHOTOS [--resolution 1024] [--steps 4]
"""

import argparse
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from harness.checkpoints import SDXL_UNET, write_checkpoint
from harness.graph import Graph
from harness.server import Server, running_server

_SAMPLER_STEPS = 2


def measured(server: Server, label: str, graph: Graph) -> dict[str, Any]:
    """Run a workflow, and print its time and the server's peak resident memory."""
    process, peak, started = psutil.Process(server.process.pid), 0, time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(server.run, graph)
        while not job.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
    print(f"{label}: {time.monotonic() - started:.1f} s, peak {peak / 1e9:.2f} GB", flush=True)
    return job.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--resolution", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as base,
        running_server(Path(base), "--use-pytorch-cross-attention") as server,
    ):
        shutil.copytree(args.photos, server.base / "input/photos", copy_function=shutil.copyfile)
        with ProcessPoolExecutor(1) as builder:  # a process of its own gives the memory back
            file = server.base / "models/checkpoints/random.safetensors"
            builder.submit(write_checkpoint, file, SDXL_UNET).result()
        print("Device:", server.request("/system_stats")["devices"][0]["name"], flush=True)

        graph = Graph(file.name, dtype="bf16")
        dataset = graph.dataset("photos", trigger="a photo", resolution=args.resolution)
        node = graph.train(dataset, "full_size", steps=args.steps)
        shown = measured(server, "Loading, encoding and training", graph)[node.id]
        print(shown["text"][0], flush=True)

        graph = Graph(file.name, dtype="bf16")
        model = graph.load_adapter(shown["sba_saved"][0]["name"])[0]
        graph.picture(graph.sample(model, "a photo", args.resolution, steps=_SAMPLER_STEPS))
        measured(server, f"Sampling {_SAMPLER_STEPS} steps with CFG, and decoding", graph)


if __name__ == "__main__":
    main()
