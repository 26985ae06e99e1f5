"""The `sba` command. Imports wait until they are needed, so that help and mistakes come at once."""

import io
import logging
import sys
from collections.abc import Sequence

from ..errors import SBAError, is_out_of_memory
from .arguments import parser
from .console import Stopped


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # file names may lie outside its code page
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    try:
        args.run(args)
    except (SBAError, OSError) as error:
        print("sba:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        print("sba: The card ran out of memory. Close other programs that use it.", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        return stop.code if isinstance(stop, Stopped) else 130
    return 0
