"""Kill `sba train` at random moments, and compare what it continues to with an unbroken run.

python -m benchmarks.kills [--runs 20]
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from random import Random

import torch

from harness.environment import ROOT
from sba_core import cli, load_adapter
from sba_core.files import PARTIAL

_KILLS = 3
_RECIPE = (
    "--steps 24 --batch-size 3 --accumulation 2 --resolution 64 --lr 0.02 --ema 0.9 --flip "
    "--shuffle-tags --noise-offset 0.05 --save-every 2 --validate-every 5 --keep-every 8 "
    "--preview-prompts sunset --preview-every 9 --preview-steps 2"
)


@dataclass
class Result:
    equal: bool = False  # every adapter file, bit for bit, and nothing else is left
    kills: int = 0
    in_a_save: int = 0
    resumed: int = 0


def _train(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["SBA_CACHE_DIR"] = str(folder / "cache")
    paths = ["--model", ROOT / "demo/mini_sdxl", "--dataset", ROOT / "demo/dataset"]
    paths += ["--output", folder / "a.safetensors"]
    os._exit(cli.main(["train", *map(str, paths), *_RECIPE.split()]))


def _weights(folder: Path) -> dict[str, list[torch.Tensor]]:
    return {f.name: list(load_adapter(f).parameters()) for f in folder.glob("*.safetensors")}


def killed_runs(base: Path, runs: int, seed: int = 0) -> list[Result]:
    """Each is killed up to three times: at any moment, or as soon as it next writes a state."""
    context, rng = multiprocessing.get_context("forkserver"), Random(seed)
    pipeline = "diffusers.pipelines.stable_diffusion_xl.pipeline_stable_diffusion_xl"
    context.set_forkserver_preload([pipeline, "sba_core.training.train"])  # imported only once

    def start(folder: Path) -> multiprocessing.process.BaseProcess:
        (process := context.Process(target=_train, args=(folder,))).start()
        return process

    unbroken, started = start(base / "unbroken"), time.monotonic()
    unbroken.join()
    seconds, expected = time.monotonic() - started, _weights(base / "unbroken")
    results = []
    for run in range(runs):
        folder, result = base / str(run), Result()
        for kill in range(_KILLS):
            process, written = start(folder), f"a_run_*/.*{PARTIAL}"
            old = set(folder.glob(written))
            process.join(rng.uniform(0.05, 0.6) * seconds)
            while (run + kill) % 2 and process.is_alive() and not set(folder.glob(written)) - old:
                time.sleep(0.0005)
            process.kill()
            process.join()
            result.kills += process.exitcode != 0
            result.in_a_save += bool(set(folder.glob(written)) - old)
        (process := start(folder)).join()
        found, left = _weights(folder), [*folder.glob("a_run_*/*-run"), *folder.glob(written)]
        result.resumed = (folder / "log").read_text("utf-8", "replace").count("Resuming from step")
        result.equal = (
            process.exitcode == 0
            and not left
            and found.keys() == expected.keys() >= {"a.safetensors"}
            and all(all(map(torch.equal, found[name], expected[name])) for name in expected)
        )
        results.append(result)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    with tempfile.TemporaryDirectory() as base:
        results = killed_runs(Path(base), parser.parse_args().runs)
    totals = {name: sum(vars(result)[name] for result in results) for name in vars(Result())}
    print(f"{len(results)} runs:", ", ".join(f"{name} {total}" for name, total in totals.items()))


if __name__ == "__main__":
    main()
