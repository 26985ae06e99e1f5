"""Fine-tune all of distilgpt2 with Adalite, AdamW and Adafactor, each at its best rate.

python -m benchmarks.fine_tuning [--steps 100] [--only REGEX] [--untuned]
"""

import argparse
import math
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from pydoc_data.topics import topics
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from sba_core import Adalite

from .meters import Allocations, keep_freed_memory, now
from .report import table

MODEL = "distilbert/distilgpt2"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_BATCH, _TOKENS, _JUDGED = 2, 128, 32
_FACTOR = 10**0.5  # between two rates that are tried


class Contender(NamedTuple):
    make: Callable[..., torch.optim.Optimizer]
    rate: float  # where its search starts
    dtype: torch.dtype = torch.bfloat16


_ADAMW = partial(torch.optim.AdamW, fused=True)
CONTENDERS = {
    "AdamW, fp32": Contender(_ADAMW, 1e-4, torch.float32),
    "AdamW": Contender(_ADAMW, 3e-4),
    "Adafactor": Contender(torch.optim.Adafactor, 3e-3),
    "Adalite, fused": Contender(partial(Adalite, fused=True), 1e-5),
    "Adalite, fused, no trust ratio": Contender(
        partial(Adalite, fused=True, trust_ratio=False, eps=1e-30, weight_decay=0), 3e-4
    ),
}


@cache
def _texts() -> tuple[Tensor, Tensor, Tensor]:
    """Python's language reference, which comes with Python: to train, to tune and to judge on."""
    # Topics quote each other whole, so each paragraph is taken once.
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    words = "\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(words, verbose=False).input_ids)
    rows = ids.unfold(0, _TOKENS, _TOKENS)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(DEVICE)
    return rows[2 * _JUDGED :], rows[:_JUDGED], rows[_JUDGED : 2 * _JUDGED]


def _model(dtype: torch.dtype) -> Any:
    """Without dropout."""
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    return model.to(DEVICE).eval()


@torch.no_grad()
def _loss(model: Any, rows: Tensor) -> float:
    losses = [model(batch, labels=batch).loss for batch in rows.split(4)]
    return float(torch.stack(losses).mean().nan_to_num(math.inf))


def _steps(model: Any, optimizer: Any, steps: int) -> Iterator[float]:
    """Each step's seconds. The rate rises for a tenth of the run, and then falls to zero."""
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min(10 * (done + 1) / steps, (1 - done / steps) / 0.9, 1)
    )
    for batch in islice(_texts()[0].split(_BATCH), steps):
        started = now(DEVICE)
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield now(DEVICE) - started


def memory(contender: Contender) -> tuple[int, int]:
    """Bytes of weights, gradients and state after a backward pass, and the peak of everything."""
    model, batch = _model(contender.dtype), _texts()[0][:_BATCH]
    weights = list(model.parameters())
    with Allocations(DEVICE) as allocations:
        list(_steps(model, optimizer := contender.make(weights, lr=contender.rate), 2))
    model(batch, labels=batch).loss.backward()
    state = (each for values in optimizer.state.values() for each in values.values())
    held = (*weights, *(p.grad for p in weights), *state)
    peak = allocations.peak + sum(p.nbytes for p in weights)
    return sum(each.nbytes for each in held if isinstance(each, Tensor)), peak


class Trial(NamedTuple):
    tuning_loss: float
    rate: float
    held_out_loss: float


def _tuned(name: str, steps: int, search: bool) -> Trial:
    """A rate that is better than both of its neighbours."""
    contender = CONTENDERS[name]

    @cache
    def trial(power: int) -> Trial:
        model, rate = _model(contender.dtype), contender.rate * _FACTOR**power
        list(_steps(model, contender.make(model.parameters(), lr=rate), steps))
        found = Trial(_loss(model, _texts()[1]), rate, _loss(model, _texts()[2]))
        print(name, found, file=sys.stderr)
        return found

    at = 0
    while search and (best := min((at - 1, at, at + 1), key=trial)) != at:
        at = best
    return trial(at)


def _seconds(names: list[str], steps: int) -> dict[str, float]:
    """The median step of each. They take turns, so that a drifting machine favours none."""
    runs = []
    for make, rate, dtype in map(CONTENDERS.__getitem__, names):
        runs.append(_steps(model := _model(dtype), make(model.parameters(), lr=rate), steps))
    return dict(zip(names, map(median, zip(*zip(*runs, strict=True), strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="One pass is about 250.")
    parser.add_argument("--only", default="", help="A regular expression for the rows.")
    parser.add_argument("--untuned", action="store_true", help="Try one rate each.")
    args = parser.parse_args()
    keep_freed_memory(3 * 10**9)
    rows = [["Before training", "", f"{_loss(_model(torch.bfloat16), _texts()[2]):.3f}", *[""] * 3]]
    names = list(filter(re.compile(args.only).search, CONTENDERS))
    for name, seconds in _seconds(names, min(args.steps, 12)).items():
        best = _tuned(name, args.steps, not args.untuned)
        sizes = (f"{size / 1e6:,.0f}" for size in memory(CONTENDERS[name]))
        figures = f"{best.rate:.0e}", f"{best.held_out_loss:.3f}", f"{seconds:.2f}"
        rows.append([name, *figures, *sizes])
    header = ["Optimizer", "Rate", "Held-out loss", "s a step", "Held MB", "Peak MB"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
