"""Time the way from a folder to the first training step, beside ComfyUI's own dataset nodes.

python -m benchmarks.datasets [--counts 1000 10000] [--photos 40]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from harness.checkpoints import add_shape_option, write_checkpoint
from harness.graph import MINIATURE, Graph
from harness.inprocess import import_comfyui, import_from_pack
from harness.server import Server, WorkflowError, running_server
from sba_core.data.cache import DiskCache
from sba_core.data.folder import read_dataset
from sba_core.model.backbone import Text
from sba_core.settings import DatasetSettings, ModelSettings
from sba_core.training.encode import encoded
from sba_core.training.train import FITTING

_CHECKPOINT = "random.safetensors"
_RUNS = count()


def write_photos(folder: Path, number: int, size: tuple[int, int]) -> None:
    """Distinct JPEGs with grain, so that they decode as slowly as photos do, and captions."""
    folder.mkdir(parents=True)
    grain = Image.effect_noise(size, 40).convert("RGB")

    def write(index: int) -> None:
        coarse = np.random.default_rng(index).integers(256, size=(9, 12, 3), dtype=np.uint8)
        scene = Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)
        Image.blend(scene, grain, 0.15).save(folder / f"{index}.jpg", quality=90)
        (folder / f"{index}.txt").write_text(f"photo {index}, outdoors, soft light, from above")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write, range(number)))


def until_ready(server: Server, label: str, graph: Graph) -> None:
    """Print the time until training would start, and how far the server's memory rose."""
    process, said = psutil.Process(server.process.pid), len(server.log())
    peak = before = process.memory_info().rss
    started, job = time.perf_counter(), server.queue(graph)
    while FITTING not in server.log()[said:]:
        if server.request(f"/history/{job}"):
            server.wait(job)  # raises its error
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.05)
    seconds = time.perf_counter() - started
    server.request("/interrupt", {})
    with suppress(WorkflowError):
        server.wait(job)
    if label:
        print(f"{label}: {seconds:.2f} s, memory +{(peak - before) / 1e9:.2f} GB", flush=True)


def _loading(model: str) -> Graph:
    return Graph(model, dtype="bf16" if model == _CHECKPOINT else "auto")


def ours(model: str, folder: str, resolution: int) -> Graph:
    graph = _loading(model)
    # keep_tags changes nothing here, except that ComfyUI runs the node again.
    dataset = graph.dataset(folder, resolution=resolution, keep_tags=next(_RUNS))
    # That limit ends the run where it would start.
    graph.train(dataset, "unused", hold_out=False)
    return graph


def comfyuis(model: str, folder: str, size: tuple[int, int]) -> Graph:
    graph = _loading(model)
    loaded = graph.add("LoadImageTextDataSetFromFolder", folder=folder)
    scaling = {"upscale_method": "lanczos", "width": size[0], "height": size[1], "crop": "center"}
    images = graph.add("ImageScale", image=loaded[0], **scaling)[0]
    made = graph.add(
        "MakeTrainingDataset", images=images, texts=loaded[1], vae=graph.vae, clip=graph.clip
    )
    graph.train(None, "unused", latents=made[0], conditioning=made[1])
    return graph


def cold(server: Server, model: str, photos: int, resolution: int) -> None:
    folder = server.base / "input" / f"phone_{resolution}"
    write_photos(folder, photos, (4032, 3024))
    with tempfile.TemporaryDirectory() as cache:
        settings = DatasetSettings(resolution=resolution)
        bucket = (
            read_dataset(folder, settings, cache=DiskCache(Path(cache))).examples[0].framing.bucket
        )
    what = f"{photos} photos of 12 MP at {resolution} px, {model}"
    until_ready(server, "", ours(model, "demo/dataset", 64))  # loads the model
    for state in ("cold", "warm"):
        until_ready(server, f"{what}, SBA {state}", ours(model, folder.name, resolution))
    until_ready(server, f"{what}, ComfyUI's nodes", comfyuis(model, folder.name, bucket))
    server.request("/free", {"free_memory": True})


def fill(base: Path, folder: Path) -> None:
    """Fill the cache with random tensors of SDXL's sizes: a CPU's VAE would need a day."""
    import_comfyui(cpu=not torch.cuda.is_available())
    with torch.inference_mode():
        file = base / "models" / "checkpoints" / _CHECKPOINT
        parts = import_from_pack("nodes.host.loading").load_sdxl(file, ModelSettings("bf16"))
    build = import_from_pack("nodes.host.backbone").ComfyBackbone

    filler = build(*parts)
    filler.encode_image = lambda pixels: torch.randn(4, pixels.shape[0] // 8, pixels.shape[1] // 8)
    filler.encode_text = lambda _: Text(torch.randn(77, 2048), torch.randn(1280))
    store = DiskCache(base / "user" / "__sba_cache")
    with encoded(filler, read_dataset(folder, DatasetSettings(), cache=store)):
        pass
    if os.name != "nt":
        os.sync()  # or writing it all out would be timed too


def warm(server: Server, pictures: int) -> None:
    folder = server.base / "input" / f"{pictures} pictures"
    write_photos(folder, pictures, (1200, 900))
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            started, command = time.perf_counter(), Path(sys.executable).with_name("sba")
            env = os.environ | {"SBA_CACHE_DIR": cache}
            subprocess.run([command, "dataset", folder], env=env, capture_output=True, check=True)
            print(f"{folder.name}, sba dataset, {state}: {time.perf_counter() - started:.2f} s")
    with ProcessPoolExecutor(1) as other:  # a process of its own gives the memory back
        other.submit(fill, server.base, folder).result()
    for label in ("", *[f"{folder.name}, the nodes, warm"] * 3):  # the first draws the sheet
        until_ready(server, label, ours(_CHECKPOINT, folder.name, 1024))
    shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="*", default=[1000, 10_000])
    parser.add_argument("--photos", type=int, default=40)
    parser.add_argument("--resolution", type=int, default=1024, help="For SDXL's own VAE.")
    add_shape_option(parser)
    args = parser.parse_args()
    os.environ.pop("SBA_CACHE_DIR", None)
    with tempfile.TemporaryDirectory() as base, running_server(Path(base)) as server:
        write_checkpoint(server.base / "models" / "checkpoints" / _CHECKPOINT, args.unet)
        if args.photos:
            cold(server, MINIATURE, args.photos, 256)
            cold(server, _CHECKPOINT, max(1, args.photos // 10), args.resolution)
        for pictures in args.counts:
            warm(server, pictures)


if __name__ == "__main__":
    main()
