"""The simulated card's state, most of which lives in the stand-in for the CUDA runtime."""

import ctypes
import hashlib
import os
import subprocess
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..environment import CACHE, ROOT

_PACKAGES = Path(sysconfig.get_path("purelib"))
HEADERS = _PACKAGES / "nvidia/cu13/include", _PACKAGES / "triton/backends/nvidia/include"
_SOURCE = Path(__file__).with_name("runtime.c")


@dataclass(frozen=True)
class Model:
    """Which card to simulate. ComfyUI chooses number formats by its name and capability."""

    name: str = "NVIDIA RTX 3070"
    gigabytes: float = 8.0
    capability: int = 86

    def launcher(self) -> list[str]:
        """The start of a command line that runs a script or a module on this card."""
        # The pack's folder must not stay on the path, as its `nodes` would hide ComfyUI's.
        code = (
            f"import sys; sys.path.insert(0, {str(ROOT)!r}); "
            "from harness.simulated_card.__main__ import main; del sys.path[0]; main()"
        )
        options = [f"--{name}={value}" for name, value in vars(self).items()]
        return [sys.executable, "-c", code, *options]


def _load_runtime() -> ctypes.CDLL:
    """Compile it if that has not been done, and load it where torch will find it first."""
    digest = hashlib.sha256(_SOURCE.read_bytes() + bytes(_PACKAGES)).hexdigest()
    library = CACHE / f"simulated_card_{digest[:12]}.so"
    if not library.exists():
        CACHE.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-shared", "-fPIC", "-O1", "-w", "-Wl,-soname,libcuda.so.1"]
        includes = [f"-I{folder}" for folder in HEADERS]
        subprocess.run(["cc", *flags, *includes, _SOURCE, "-o", partial], check=True)
        partial.replace(library)
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


class _Variable:
    """The `size_t` of the same name in runtime.c."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, card: "Card", _: type) -> int:
        return ctypes.c_size_t.in_dll(card.runtime, self._name).value

    def __set__(self, card: "Card", value: int) -> None:
        ctypes.c_size_t.in_dll(card.runtime, self._name).value = value


class Card:
    capability = _Variable()
    capacity = _Variable()  # torch reads it once, so it must not change
    used = _Variable()
    pool_waste = _Variable()
    waits = _Variable()  # how often the host has waited for the card
    launches = _Variable()  # of real CUDA kernels, which do nothing here
    capturing = _Variable()
    captures = _Variable()

    def __init__(self, model: Model) -> None:
        self.model, self.runtime = model, _load_runtime()
        self.capacity, self.capability = round(model.gigabytes * 2**30), model.capability
        name = (ctypes.c_char * 256).in_dll(self.runtime, "name")
        name.value = f"{model.name} (simulated)".encode()
        self.hollow = False  # if set, kernels only allocate: for the memory of large shapes
        self.graphs: dict[int, list[Callable[[], object]]] = defaultdict(list)

    def launch(self, work: Callable[[], object]) -> None:
        """Do a kernel's work, or during a capture keep it for the graph's replays."""
        if self.hollow:
            return
        if self.capturing:
            self.graphs[self.captures].append(work)
        else:
            work()

    def wait(self, reason: str) -> None:
        """Count a wait of the host for the card. A capture forbids it."""
        if self.capturing:
            raise RuntimeError(f"CUDA error: not permitted when stream is capturing: {reason}")
        self.waits += 1

    def check_no_kernel_escaped(self) -> None:
        if self.launches:
            raise RuntimeError(f"{self.launches} CUDA kernels were not simulated, and did nothing.")
