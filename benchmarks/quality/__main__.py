"""Train SBAs and tuned PEFT LoRAs on the miniature, and compare what they learn and leak."""

import argparse
import json
import math
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple, cast

import torch
from diffusers import StableDiffusionXLPipeline

from harness.environment import ROOT
from sba_core.adapter import lock
from sba_core.adapter.lora_fit import applied, fit_lora
from sba_core.adapter.stacked import UNetAdapter
from sba_core.data.folder import read_dataset
from sba_core.settings import DatasetSettings, ExportSettings, TrainSettings
from sba_core.training.encode import encoded

from . import learners, pictures
from .concepts import HELD_OUT, TUNING, Concept
from .judging import Judge, using
from .learners import Learned, Learner, learn, new_backbone

_RANK, _BATCH = 8, 4
LORA, WIDE, SBA, SHORT = "LoRA", "LoRA, equal parameters", "SBA", "SBA, 45% of the steps"
EXPORTED = "SBA exported as a LoRA"


class Method(NamedTuple):
    learner: Learner
    rank: int
    steps: int
    lr: float = 0.0


class Task:
    def __init__(self, pipeline: Any, concept: Concept, folder: Path, held: ExitStack) -> None:
        self.pipeline, self.trigger, base = pipeline, concept.trigger, new_backbone(pipeline)
        trained, held_out = concept.write(folder)
        dataset = read_dataset(trained, DatasetSettings(trigger=concept.trigger))
        self.data = held.enter_context(encoded(base, dataset))
        self.judge = Judge(base, held_out, concept.trigger)
        self.prompts = [f"{self.trigger}, {caption}" for _, caption in self.judge.pictures]

    def learn(self, method: Method, seed: int, looks: int = 1) -> Learned:
        settings = TrainSettings(method.steps, method.lr, _BATCH, seed, method.lr)
        job = method.learner, self.pipeline, self.data, settings, method.rank
        return learn(*job, self.judge.loss, looks)


def _tuned(method: Method, tasks: Sequence[Task], rates: Sequence[float]) -> Method:
    """The rate that leaves the least of the base model's loss."""

    def left(lr: float) -> float:
        runs = [(task.learn(method._replace(lr=lr), 0), task.judge) for task in tasks]
        share = fmean(learned.curve[-1][1] / judge.base_loss for learned, judge in runs)
        print(f"{method.learner.__name__} {method.rank}, lr {lr}: {share:.4f}", file=sys.stderr)
        return share if math.isfinite(share) else math.inf

    return method._replace(lr=min(rates, key=left))


def _reached(curve: list[tuple[float, float]], goal: float) -> float:
    return next((seconds for seconds, loss in curve if loss <= goal), math.inf)


def _trial(task: Task, methods: dict[str, Method], seed: int, rows: list[pictures.Row]) -> Any:
    """Each method's figures. `rows` gets the first seed's pictures."""
    judge, order = task.judge, list(methods)[:: -1 if seed % 2 else 1]
    runs = {name: task.learn(methods[name], seed, looks=20) for name in order}
    (seconds, goal), found = runs[LORA].curve[-1], dict[str, Any]()
    for name in methods:
        with using(run := runs[name]) as backbone:
            found[name] = {
                "parameters": run.parameters,
                "seconds": run.curve[-1][0],
                "loss": run.curve[-1][1],
                "loss / LoRA's": run.curve[-1][1] / goal,
                "time to LoRA's loss": _reached(run.curve, goal) / seconds,
                "gain": judge.gain(backbone),
                "leak": judge.leak(backbone),
                "curve": run.curve,
            }

    adapter, base = cast(UNetAdapter, runs[SBA].adapter).copy(), new_backbone(task.pipeline)
    lora, error = fit_lora(base, adapter, task.prompts[0], (128, 128), ExportSettings())
    with applied(lora, base.unet):
        found[EXPORTED] = {"gain": judge.gain(base), "leak": judge.leak(base), "error": error}
    for figures in found.values():
        figures["gain / LoRA's"] = figures["gain"] / found[LORA]["gain"]
    found[EXPORTED]["gain / SBA's"] = found[EXPORTED]["gain"] / found[SBA]["gain"]

    if seed == 0:
        adapter.metadata = lock.with_lock({}, task.trigger, locked=True)
        targets = [image for image, _ in judge.pictures]
        bare = "a blue square on a grey background"
        drawn = pictures.row(task.pipeline, runs[LORA], adapter, lora, task.prompts, bare)
        rows.append({"Held out": targets, **drawn})
        for name in (LORA, pictures.FOLLOWING, pictures.POSITIVE_ONLY, EXPORTED):
            found.setdefault(name, {})["CFG 7 distance"] = pictures.distance(drawn[name], targets)
    return found


def _table(trials: Iterable[Any]) -> str:
    """Means and standard deviations."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        for method, figures in trial.items():
            for name in figures.keys() - {"curve"}:
                values[method][name].append(figures[name])
    columns = sorted({name for figures in values.values() for name in figures})

    def cell(each: list[float]) -> str:
        finite = list(filter(math.isfinite, each))
        spread = f" ± {stdev(finite):.2g}" if len(set(finite)) > 1 else ""
        missed = f" ({len(each) - len(finite)} of {len(each)} never)" * (finite != each)
        return (f"{fmean(finite):.4g}{spread}" if finite else "") + missed

    lines = [["Method", *columns], ["---"] * (len(columns) + 1)]
    lines += [[method, *(cell(figures[c]) for c in columns)] for method, figures in values.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="dev.py bench quality", description=__doc__)
    add = parser.add_argument
    add("--steps", type=int, default=300, help="In each run. Default: 300.")
    add("--seeds", type=int, default=3, help="Default: 3.")
    add("--rates", type=float, nargs="+", default=[2e-3, 4e-3, 8e-3, 16e-3, 32e-3], help="To tune.")
    add("--concepts", nargs="+", choices=HELD_OUT, default=list(HELD_OUT))
    add("--output", type=Path, default=ROOT / ".cache" / "quality", help="For the JSON and grid.")
    return parser.parse_args(argv)


def _compare(pipeline: Any, args: argparse.Namespace, scratch: Path, held: ExitStack) -> None:
    tuning = [Task(pipeline, concept, scratch / name, held) for name, concept in TUNING.items()]
    methods = {
        LORA: Method(learners.lora, _RANK, args.steps),
        SBA: Method(learners.sba, _RANK, args.steps),
    }
    sizes = [tuning[0].learn(method._replace(steps=1), 0).parameters for method in methods.values()]
    methods[WIDE] = methods[LORA]._replace(rank=round(_RANK * sizes[1] / sizes[0]))
    methods = {name: _tuned(method, tuning, args.rates) for name, method in methods.items()}
    methods[SHORT] = methods[SBA]._replace(steps=math.ceil(0.45 * args.steps))
    print(f"The miniature, on a CPU with {torch.get_num_threads()} threads, at batch {_BATCH}")
    for name, method in methods.items():
        print(f"{name}: rank {method.rank}, {method.steps} steps, lr {method.lr}")

    trials, rows = {}, list[pictures.Row]()
    for name in args.concepts:
        task = Task(pipeline, HELD_OUT[name], scratch / name, held)
        trials[name] = [_trial(task, methods, seed, rows) for seed in range(args.seeds)]
        print(f"\n{name}, from {task.judge.base_loss:.4f}\n\n{_table(trials[name])}", flush=True)
    print(f"\nAll\n\n{_table(trial for each in trials.values() for trial in each)}", flush=True)
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "trials.json").write_text(json.dumps(trials, indent=1), encoding="utf-8")
    pictures.grid(dict(zip(trials, rows, strict=True))).save(args.output / "grid.png")


def main(argv: Sequence[str] | None = None) -> None:
    args = _arguments(argv)
    pipeline = StableDiffusionXLPipeline.from_pretrained(
        ROOT / "demo/mini_sdxl", dtype=torch.float32
    )
    pipeline.set_progress_bar_config(disable=True)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as held:
        os.environ["SBA_CACHE_DIR"] = str(Path(scratch, "cache"))
        _compare(pipeline, args, Path(scratch), held)


if __name__ == "__main__":
    main()
