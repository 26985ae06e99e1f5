"""`python -m sba_core` is the `sba` command, in the form that torchrun and accelerate start."""

import sys

from .cli import main

sys.exit(main())
