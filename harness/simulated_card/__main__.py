"""Run a script or a module with the simulated card plugged in.

python -m harness.simulated_card -m sba_core train ...
python -m harness.simulated_card --cuda-malloc-async ComfyUI/main.py ...
"""

import argparse
import os
import runpy
import sys
from pathlib import Path

from . import Model, install


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", default=Model.name)
    parser.add_argument("--gigabytes", type=float, default=Model.gigabytes)
    parser.add_argument(
        "--capability", type=int, default=Model.capability, help="75 has no bf16 or flash."
    )
    parser.add_argument(
        "--cuda-malloc-async",
        action="store_true",
        help="The allocator that ComfyUI chooses. Here torch is imported before it can choose.",
    )
    parser.add_argument("-m", dest="is_module", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.cuda_malloc_async:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
    card = install(Model(args.name, args.gigabytes, args.capability))

    sys.argv = args.command
    try:
        if args.is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
            runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        card.check_no_kernel_escaped()


if __name__ == "__main__":
    main()
