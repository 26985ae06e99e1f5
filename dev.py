"""Set up, test and demonstrate ComfyUI-SBA. Each command installs what it needs into .venv.

python dev.py demo     train and sample in a real ComfyUI, and write a before-and-after sheet
python dev.py check    check the pack on your own card, and print a report; see --help
python dev.py bench    time this trainer beside its peers, at SDXL's full size; see --help
python dev.py bench quality    compare what an SBA and a LoRA learn, on the miniature
python dev.py test     run the quick tests; further arguments go to pytest
python dev.py test --all       run the slow ones too
python dev.py test --windows   run the tests of files, runs and the server under Wine
python dev.py lint     run ruff and mypy
python dev.py setup    only install, and print the ComfyUI folder in use
"""

import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).absolute().parent
sys.path.insert(0, str(ROOT))  # the Python of a portable ComfyUI does not add this itself

from harness import environment, wine  # noqa: E402

# These can also run in the Python of a user's own ComfyUI, whose torch suits their card.
PROGRAMS = {
    "demo": "demo.run",
    "check": "card_check",
    "bench": "benchmarks.side_by_side",
    "bench quality": "benchmarks.quality",
}
_WRONG_PYTHON = (
    "Run this with the Python that runs your ComfyUI. For the portable one, that is\n"
    r"  ..\..\..\python_embeded\python.exe dev.py check"
)
# What Windows could do differently: files, locks, cancel, resume and the server.
UNDER_WINE = [
    *(f"tests/quick/{subject}" for subject in ("data", "files", "server")),
    *(f"tests/quick/training/test_{name}.py" for name in ("platforms", "resume")),
    "tests/quick/adapter/test_file.py",
    "tests/quick/command/test_command.py",
]


def run(*arguments: str | Path, cwd: Path = ROOT) -> None:
    """Run the environment's Python, and stop with its exit code if it fails."""
    if code := subprocess.call([environment.PYTHON, *arguments], cwd=cwd):
        sys.exit(code)


def lint() -> None:
    run("-m", "ruff", "check")
    run("-m", "ruff", "format", "--check")
    with tempfile.TemporaryDirectory() as scratch:
        # mypy refuses a package whose folder has a hyphen in its name.
        environment.copy_pack(Path(scratch, "pack"))
        mypy = ["-m", "mypy", "--config-file", str(ROOT / "pyproject.toml")]
        run(*mypy, "--cache-dir", ROOT / ".mypy_cache" / "pack", "-p", "pack", cwd=Path(scratch))
    run(*mypy, "-m", "dev", "-p", "harness", "-p", "demo", "-p", "benchmarks", "-p", "card_check")


def test(arguments: list[str]) -> None:
    """Files are shared out among processes, each of which starts its servers once."""
    rest = [argument for argument in arguments if argument not in ("--all", "--windows")]
    pytest = ["-m", "pytest"]
    if "--windows" in arguments:  # in one process: pytest-xdist's did not start under Wine 8
        wine.set_up()
        sys.exit(wine.run_python(*pytest, "-o", f"testpaths={' '.join(UNDER_WINE)}", *rest))
    environment.set_up_browser()
    tiers = "tests/slow tests/quick" if "--all" in arguments else "tests/quick"
    shared_out = ["--numprocesses=auto", "--dist=loadfile", "--no-loadscope-reorder"]
    run(*pytest, *shared_out, "-o", f"testpaths={tiers}", *rest)


def main() -> None:
    command, *rest = sys.argv[1:] or [""]
    if rest and f"{command} {rest[0]}" in PROGRAMS:
        command = f"{command} {rest.pop(0)}"
    if command not in (*PROGRAMS, "test", "lint", "setup"):
        print(__doc__)
        sys.exit(0 if command in ("-h", "--help") else 2)
    in_users_python = command in PROGRAMS and environment.is_users_comfyui_python()
    if command == "check" and environment.users_comfyui() and not in_users_python:
        sys.exit(_WRONG_PYTHON)
    if not in_users_python:
        environment.set_up()
    if in_users_python or (command in PROGRAMS and environment.is_own_python()):
        sys.argv[1:] = rest
        runpy.run_module(PROGRAMS[command], run_name="__main__")
    elif command in PROGRAMS:
        run("-m", PROGRAMS[command], *rest)
    elif command == "test":
        test(rest)
    elif command == "lint":
        lint()
    else:
        print(environment.comfyui_folder())


if __name__ == "__main__":
    main()
