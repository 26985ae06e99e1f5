"""Train and sample once at SDXL's full size on a real ComfyUI server, with random weights.

python -m benchmarks.full_size PHOTOS [--resolution 1024] [--steps 4]
"""

import argparse
import re
import shutil
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from safetensors.torch import load_file

from harness.checkpoints import add_shape_option, write_checkpoint
from harness.graph import Graph
from harness.server import Server, running_server

_SAMPLER_STEPS = 2
_PHASES = re.compile("Encoding (?:pictures|captions)|Fitting into memory|Training(?=:)|Previewing")


def measured(server: Server, first_phase: str, graph: Graph) -> dict[str, Any]:
    """Run a workflow, and print the time and the server's peak resident memory in each phase."""
    process, said = psutil.Process(server.process.pid), len(server.log())
    samples: dict[str, list[tuple[float, int]]] = defaultdict(list)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(server.run, graph)
        while not job.done():
            phase = [first_phase, *_PHASES.findall(server.log(), said)][-1]
            samples[phase].append((time.monotonic(), process.memory_info().rss))
            time.sleep(0.05)
    for phase, taken in samples.items():
        seconds, peak = taken[-1][0] - taken[0][0], max(memory for _, memory in taken)
        print(f"{phase}: {seconds:.0f} s, peak {peak / 1e9:.1f} GB", flush=True)
    return job.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--resolution", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--trigger", default="a photo")
    add_shape_option(parser)
    args = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as base,
        running_server(Path(base), "--use-pytorch-cross-attention") as server,
    ):
        shutil.copytree(args.photos, server.base / "input/photos", copy_function=shutil.copyfile)
        write_checkpoint(file := server.base / "models/checkpoints/random.safetensors", args.unet)
        print("Device:", server.request("/system_stats")["devices"][0]["name"], flush=True)

        graph = Graph(file.name, dtype="bf16")
        dataset = graph.dataset("photos", trigger=args.trigger, resolution=args.resolution)
        node = graph.train(dataset, "full_size", steps=args.steps)
        shown = measured(server, "Loading", graph)
        print(shown[dataset[0]]["text"][0], shown[node.id]["text"][0], sep="\n", flush=True)

        graph = Graph(file.name, dtype="bf16")
        model = graph.load_adapter(shown[node.id]["sba_saved"][0]["name"])[0]
        latent = graph.sample(model, "a photo", args.resolution, steps=_SAMPLER_STEPS)
        node = graph.add("SaveLatent", samples=latent, filename_prefix="sample")
        shown = measured(server, f"Sampling {_SAMPLER_STEPS} steps with CFG", graph)
        sampled = load_file(server.file(shown[node.id]["latents"][0]))["latent_tensor"]
        print("The sample is finite:", bool(sampled.isfinite().all()))
        graph.picture(latent)
        measured(server, "Decoding", graph)


if __name__ == "__main__":
    main()
