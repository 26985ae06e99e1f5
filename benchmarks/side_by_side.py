"""Train SDXL's full-size UNet, with random weights, with this pack and its peers in turn."""

import argparse
import json
import logging
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from harness.checkpoints import SDXL_UNET
from harness.environment import ROOT
from harness.inprocess import import_comfyui
from sba_core.memory.cap import memory_cap

from . import applying, ours, peers, report
from .meters import keep_freed_memory
from .models import Case, Models
from .turn import Result, Turn

REFERENCE = "PEFT LoRA"
_EIGHT_GB_CARD = 7.5  # what the driver and a desktop leave of it


def _trainers(case: Case, device: torch.device) -> dict[str, Callable[[Turn], None]]:
    trainers: dict[str, Callable[[Turn], None]] = {
        REFERENCE: partial(peers.peft, checkpointing=False),
        "SBA library": ours.library,
    }
    variants: dict[str, dict[str, Any]] = {"": {}}
    if case.batch * case.resolution**2 >= 1024**2:  # anything smaller fits such a card as it is
        variants[", 8 GB card"] = {"memory_limit": _EIGHT_GB_CARD}
    variants[", checkpointing on"] = {"checkpointing": "on"}
    if device.type == "cuda":
        variants[", CUDA graphs"] = {"cuda_graphs": True}
        variants[", CUDA graphs, compiled"] = {"cuda_graphs": True, "compile": "on"}
    for label, options in variants.items():
        for bits in ("16", "8"):
            trainers[f"SBA Train, {bits} bits{label}"] = partial(
                ours.node, precision=bits, **options
            )
    trainers |= {
        "PEFT LoRA, checkpointing": partial(peers.peft, checkpointing=True),
        "PEFT LoRA, compiled": partial(peers.peft, checkpointing=False, compiled=True),
        "PEFT LoRA, checkpointing, compiled": partial(
            peers.peft, checkpointing=True, compiled=True
        ),
        "TrainLoraNode, depth 2": partial(peers.comfy_trainer, checkpointing=True, bypass=False),
        "TrainLoraNode, depth 2, bypass": partial(
            peers.comfy_trainer, checkpointing=True, bypass=True
        ),
        "TrainLoraNode, bypass": partial(peers.comfy_trainer, checkpointing=False, bypass=True),
        "The article's SBA": peers.article,
        "Frozen model alone": peers.floor,
    }
    if device.type == "cuda":  # no peer offers this, so it shows how much of our lead it makes
        graphed = partial(peers.peft, checkpointing=False, graphed=True)
        trainers["PEFT LoRA, given CUDA graphs"] = graphed
        trainers["PEFT LoRA, compiled, given CUDA graphs"] = partial(graphed, compiled=True)
    return trainers


def _case(text: str) -> Case:
    found = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
    if not found or int(found[1]) % 64:
        raise argparse.ArgumentTypeError("write it like 1024x1, with pixels in multiples of 64")
    return Case(int(found[1]), int(found[2]))


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="dev.py bench", description=__doc__)
    add = parser.add_argument
    cases = [Case(512, 1), Case(512, 2), Case(1024, 1)]
    add("--cases", type=_case, nargs="+", default=cases, help="Default: 512x1 512x2 1024x1.")
    add("--only", type=re.compile, default="", help="A pattern for trainers, as in 'PEFT|8 bits'.")
    add("--rounds", type=_count, default=2, help="Turns for each trainer. Default: 2.")
    add("--steps", type=_count, help="Timed in a turn. Default: 10 on a GPU, 1 on a CPU.")
    add("--cpu", action="store_true", help="Even if there is a GPU.")
    add("--unet-config", type=Path, help="A diffusers config.json, for a UNet other than SDXL's.")
    add("--json", type=Path, default=ROOT / ".cache" / "bench.json", help="Where to write it all.")
    return parser.parse_args(argv)


def _setting(models: Models) -> dict[str, str]:
    if models.device.type == "cuda":
        card = torch.cuda.get_device_properties(models.device)
        device = f"{card.name}, {card.total_memory / 1e9:.1f} GB"
    else:
        device = f"CPU ({platform.machine()}), {torch.get_num_threads()} threads"
    versions = {package.name: package.version for package in distributions()}
    return {
        "device": device,
        "system": platform.system(),
        "dtype": str(models.dtype).removeprefix("torch."),
        "random weights": f"{sum(w.numel() for w in models.weights.values()):,}",
        "ComfyUI": import_module("comfyui_version").__version__,
        **{name: versions[name] for name in ("torch", "diffusers", "peft") if name in versions},
    }


def _train(models: Models, case: Case, args: argparse.Namespace) -> dict[str, Result]:
    """Every other round runs backwards, so that a drift in speed favours no one."""
    trainers = _trainers(case, models.device)
    results = {name: Result() for name in trainers if args.only.search(name)}
    for done in range(args.rounds):
        for name in reversed(results) if done % 2 else results:
            if not (result := results[name]).failure:
                Turn(models, case, args.steps, result).take(trainers[name])
                said = result.failure or f"{result.seconds[-1]:.3g} s"
                print(f"{case}, round {done + 1}: {name}: {said}", file=sys.stderr, flush=True)
    return results


def main(argv: Sequence[str] | None = None) -> None:
    args = _arguments(argv)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    gpu = torch.cuda.is_available() and not args.cpu
    args.steps = args.steps or (10 if gpu else 1)
    comfy = import_comfyui(cpu=not gpu, use_pytorch_cross_attention=True)
    comfy.utils.set_progress_bar_enabled(False)
    logging.getLogger().setLevel(logging.ERROR)

    device = comfy.model_management.get_torch_device()
    half = gpu and not torch.cuda.is_bf16_supported(including_emulation=False)
    config = json.loads(args.unet_config.read_bytes()) if args.unet_config else SDXL_UNET
    models = Models(config, device, torch.float16 if half else torch.bfloat16)
    record: dict[str, Any] = {"setting": _setting(models), "cases": []}
    print("; ".join(f"{name} {value}" for name, value in record["setting"].items()))
    args.json.parent.mkdir(parents=True, exist_ok=True)

    ours.encoders()  # now, so that no trainer's peak includes them
    free = comfy.model_management.get_free_memory(device)
    if not gpu:
        keep_freed_memory(min(free // 2, 2 * sum(w.nbytes for w in models.weights.values())))
        # The system counts the kept heap as taken, and both hosts' trainers would hold back.
        comfy.model_management.get_free_memory = lambda dev=None, torch_free_too=False: (
            (free, free) if torch_free_too else free
        )
    sampled = {}
    record["loading_seconds"] = applying.loading_seconds(models)
    with memory_cap(free, device):
        for case in args.cases:
            results = _train(models, case, args)
            print(f"\n{case}\n\n{report.training_table(results, REFERENCE)}", flush=True)
            entry = {**case._asdict(), "training": {n: asdict(r) for n, r in results.items()}}
            try:
                sampled[case] = applying.sampling(models, case, 2 * args.rounds * args.steps)
                entry["sampling"] = asdict(sampled[case])
            except torch.OutOfMemoryError:
                print(f"{case}: sampling ran out of memory", file=sys.stderr)
            record["cases"].append(entry)
            args.json.write_text(json.dumps(record, indent=1), encoding="utf-8")
    print(f"\n{report.sampling_table(sampled)}")
    print(f"\nLoading and applying an adapter: {record['loading_seconds']:.2f} s")
    print(f"Written to {args.json}", file=sys.stderr)


if __name__ == "__main__":
    main()
