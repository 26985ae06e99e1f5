"""Check the pack on this machine's card, and print a report for a bug tracker.

Run it with your ComfyUI's Python, while ComfyUI itself is closed. It needs no network, installs
nothing, leaves your files alone, and ends within 8 minutes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from harness import simulated_card
from harness.environment import ROOT, comfyui_folder

from .report import Row, as_markdown, attempt

_SECONDS = 460  # for all of it, which leaves time to start and to clean up
_NO_TIME = "The other parts left too little time for it."
# Each part runs in a process of its own, so that a crash or a hang spoils no other. With its name
# is the most seconds that it may take. Compiling is the slowest and the least needed.
_PARTS = {
    "Card": 90,
    "Gradients": 90,
    "The miniature": 120,
    "Your checkpoint": 240,
    "A full-size step": 180,
    "Compiling": 180,
}


def _checkpoint(name: str) -> Path:
    for path in (Path(name).expanduser(), comfyui_folder() / "models" / "checkpoints" / name):
        if path.is_file():
            return path.absolute()
    raise argparse.ArgumentTypeError("there is no such file, here or in models/checkpoints")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="dev.py check", description=__doc__)
    add = parser.add_argument
    add("--model", type=_checkpoint, help="Your SDXL checkpoint, to see its loss fall too.")
    add("--small", action="store_true", help="A narrow UNet and small pictures, to try this out.")
    add("--part", choices=_PARTS, help=argparse.SUPPRESS)
    add("--scratch", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def _rows_of(args: argparse.Namespace) -> Iterator[Row]:
    """Do one part, in this process."""
    import torch

    if not torch.cuda.is_available():
        yield Row("Card", "FAILED", f"torch {torch.__version__} finds no CUDA device.")
        return

    from harness.checkpoints import NARROW_UNET, SDXL_UNET
    from harness.inprocess import import_comfyui

    from . import gradients, machine, nodes_on_card, speed

    if args.part == "Your checkpoint":
        yield from nodes_on_card.with_checkpoint(
            args.scratch, args.model, 64 if args.small else 512
        )
        return
    import_comfyui(cpu=args.part == "The miniature")  # there, only its server uses the card
    if args.part == "Card":
        yield from machine.describe()
    elif args.part == "The miniature":
        yield from nodes_on_card.with_miniature(args.scratch)
    elif args.part == "A full-size step":
        size = (NARROW_UNET, 128) if args.small else (SDXL_UNET, 1024)
        yield attempt("A step", lambda: speed.time_step(*size))
    else:
        paths = gradients.EAGER if args.part == "Gradients" else gradients.COMPILED
        yield from gradients.compare(paths, args.scratch)


def _stop(process: psutil.Popen) -> None:
    """With the server that it may have started."""
    with suppress(psutil.NoSuchProcess):
        family = [*process.children(recursive=True), process]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, timeout=5)


def _run_apart(part: str, seconds: float, options: list[str]) -> list[Row]:
    """The rows that the part's process gave, and one more if it crashed or ran out of time."""
    card = simulated_card.installed
    command = [
        *(card.model.launcher() if card else [sys.executable]),
        str(ROOT / "dev.py"),
        "check",
    ]
    env = {name: value for name, value in os.environ.items() if name != "SBA_CACHE_DIR"}
    env |= {"HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        results, log = Path(name, "rows"), Path(name, "log")
        results.touch()
        command += [*options, "--part", part, "--scratch", name]
        with log.open("wb") as output:
            process = psutil.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT)
        ending = None
        try:
            if code := process.wait(seconds):
                last = log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
                ending = Row(part, "FAILED", f"It ended with code {int(code)}: {last}")
        except psutil.TimeoutExpired:
            ending = Row(part, "FAILED", f"It was stopped after {seconds:.0f} s.")
            if seconds < _PARTS[part]:
                ending = Row(part, "skipped", _NO_TIME)
        finally:
            _stop(process)
        rows = [Row(*json.loads(line)) for line in results.read_text("ascii").splitlines()]
    return [*rows, ending] if ending else rows


def _failed(rows: list[Row]) -> bool:
    return any(row.result == "FAILED" for row in rows)


def main() -> int:
    args = _arguments()
    if args.part:
        with (args.scratch / "rows").open("a", encoding="ascii") as results:
            for row in _rows_of(args):
                print(json.dumps(row), file=results, flush=True)
        return 0

    options = ["--small"] if args.small else []
    options += ["--model", str(args.model)] if args.model else []
    started, rows = time.monotonic(), list[Row]()
    for part, most in _PARTS.items():
        if part == "Your checkpoint" and not args.model:
            continue
        print(f"{part}...", file=sys.stderr, flush=True)
        if (left := started + _SECONDS - time.monotonic()) < 30:
            rows.append(Row(part, "skipped", _NO_TIME))
            continue
        rows += _run_apart(part, min(most, left), options)
        if part == "Card" and _failed(rows):
            break
    report = as_markdown(rows, private=[args.model.name] if args.model else [])
    print(f"\n{report}".encode("ascii", "backslashreplace").decode())
    verdict = "Something FAILED" if _failed(rows) else "Nothing failed"
    print(f"\n{verdict}, in {time.monotonic() - started:.0f} s.")
    return int(_failed(rows))


if __name__ == "__main__":
    sys.exit(main())
