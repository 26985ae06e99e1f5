"""Windows' own Python and torch under Wine, for the tests of files, locks and the server.

Wine is not Windows. It has Windows' paths, code pages and rules for open files, but it only
pretends to make links, and it has no card. Standard library only.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE
from typing import Any

from .environment import CACHE, PYTHON, ROOT, comfyui_folder, pip

_HOME = CACHE / "wine"
_PYTHON_HOME = _HOME / "python"
_PACKAGES = _PYTHON_HOME / "Lib" / "site-packages"
_VERSION = "3.13"  # as in the portable ComfyUI
_COMPILER = "x86_64-w64-mingw32-gcc"
_DEBIAN = "apt-get install --no-install-recommends"
_NEEDED = {
    "wine": f"{_DEBIAN} wine wine64",
    _COMPILER: f"{_DEBIAN} gcc-mingw-w64-x86-64-win32",
    "micromamba": "see https://mamba.readthedocs.io",
}
_NOT_FOR_WINDOWS = ("nvidia-", "cuda-", "triton", "comfyui-sba", "mypy", "ruff")
_DIALOGS = "mscoree,mshtml,winedbg.exe"  # about Mono, Gecko and a crash
# With Wine's own C++ runtime in their place, any exception in torch's backward kills the process.
_MICROSOFTS = "ucrtbase,msvcp140,vcruntime140,vcruntime140_1"

# Wheels that are built with Rust take their random numbers from a library that Wine 8 lacks.
_BCRYPT_PRIMITIVES = """
unsigned char SystemFunction036(void *, unsigned long);
__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long size) {
  return SystemFunction036(buffer, size);
}
"""


def _windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def _environment() -> dict[str, str]:
    folders = (_PYTHON_HOME, _PYTHON_HOME / "Library" / "bin")
    return os.environ | {
        "WINEPREFIX": str(_HOME / "prefix"),
        "WINEARCH": "win64",
        "WINEDEBUG": "-all",
        "WINEPATH": ";".join(map(_windows_path, folders)),
        "WINEDLLOVERRIDES": f"{_DIALOGS}=;{_MICROSOFTS}=n,b",
        "OMP_NUM_THREADS": "1",  # Wine makes threads wait for each other slowly
        "KMP_AFFINITY": "disabled",  # torch's OpenMP cannot read Wine's processor groups
        "COMFYUI_PATH": _windows_path(comfyui_folder()),
    }


def run_python(*arguments: str) -> int:
    """Run Windows' Python in the pack's folder, and return its exit code."""
    command = ["wine", str(_PYTHON_HOME / "python.exe"), *arguments]
    # Under Wine, Python cannot start if its output goes to a file.
    pipes: dict[str, Any] = {"stdin": PIPE, "stdout": PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=_environment(), **pipes) as process:
        assert process.stdout is not None
        while output := os.read(process.stdout.fileno(), 4096):
            os.write(sys.stdout.fileno(), output)
    return process.returncode


def _check_tools() -> None:
    if sys.platform != "linux":
        sys.exit("--windows needs Linux and Wine. On Windows itself, run: python dev.py test")
    if missing := [f"  {name}: {how}" for name, how in _NEEDED.items() if not shutil.which(name)]:
        sys.exit("\n".join(["--windows needs these programs:", *missing]))


def _requirements() -> list[str]:
    """The releases that .venv has. pip would choose dependencies by this system's markers."""
    listed = subprocess.check_output([PYTHON, "-m", "pip", "list", "--format=freeze"], text=True)
    wanted = (line for line in listed.split() if not line.lower().startswith(_NOT_FOR_WINDOWS))
    return [*(line.partition("+")[0] for line in wanted), "colorama"]


def _install_python() -> None:
    options = ["--platform", "win-64", "--override-channels", "--channel", "conda-forge"]
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(_PYTHON_HOME), *options]
    subprocess.check_call([*create, f"python={_VERSION}"])
    subprocess.check_call(["wine", "winecfg", "-v", "win10"], env=_environment())

    # Python uses WMI and CopyFile2 where it finds them, and Wine 8 has only their names.
    (_PYTHON_HOME / "DLLs" / "_wmi.pyd").unlink()
    _PACKAGES.mkdir(parents=True, exist_ok=True)
    (_PACKAGES / "wine.pth").write_text("import _winapi; del _winapi.CopyFile2\n")
    library = str(_PYTHON_HOME / "bcryptprimitives.dll")
    build = [_COMPILER, "-shared", "-xc", "-", "-o", library, "-ladvapi32"]
    subprocess.run(build, input=_BCRYPT_PRIMITIVES, text=True, check=True)


def set_up() -> None:
    """Make .cache/wine if it is missing or out of date. It takes 3 GB."""
    _check_tools()
    requirements, stamp = _requirements(), _HOME / "installed.sha256"
    digest = hashlib.sha256(" ".join([str(ROOT), _VERSION, *requirements]).encode()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    shutil.rmtree(_HOME, ignore_errors=True)
    _HOME.mkdir(parents=True)
    _install_python()
    target = ["--platform", "win_amd64", "--python-version", _VERSION, "--target", str(_PACKAGES)]
    wheels = ["--only-binary=:all:", "--no-deps", "--no-compile", "--upgrade"]
    pip("install", "--quiet", *target, *wheels, *requirements)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-warn-script-location"]
    if run_python("-m", "pip", "install", "--quiet", *offline, "--editable", "."):
        sys.exit("Set-up stopped because pip failed under Wine. Its message is above.")
    stamp.write_text(digest)
