"""Reading a TOML or JSON file of settings."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from ..errors import SBAError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SLASHES = "Write a Windows path in single quotes, or with forward slashes."
_MAX_BYTES = 100_000
_MAX_DOTS = 1000  # tomllib takes time and memory by the square of the dots in a key


def read_file(path: Path) -> str:
    """Read a small text file in any of the encodings that captions may have."""
    from ..data.captions import read_text
    from ..data.listing import File

    text = read_text(File(path.name, path, None), _MAX_BYTES)
    return re.sub("\r\n?", "\n", text).replace("\xa0", " ")  # as pasted from a web page


def read_table(path: Path) -> dict[str, Any]:
    """Read a file as JSON if it starts with a brace, which TOML cannot, and else as TOML."""
    text = read_file(path)
    if text.lstrip().startswith("{"):
        try:
            return dict(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise SBAError(f"not JSON: {error}") from None
    if text.count(".") > _MAX_DOTS:
        raise SBAError(f"it holds more than {_MAX_DOTS} full stops.")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SBAError(
            f"not TOML: {error}. {SLASHES}" if "\\" in text else f"not TOML: {error}"
        ) from None
