"""Reading the TOML and JSON files that hold settings."""

import json
import re
import sys
from typing import Any

from ..errors import SBAError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

WINDOWS_PATHS = "Write a Windows path in single quotes, or with forward slashes."
_MAX_DOTS = 1000  # tomllib takes time and memory by the square of the dots in a key


def parse_toml(text: str) -> dict[str, Any]:
    text = re.sub("\r\n?", "\n", text).replace("\xa0", " ")  # as pasted from a web page
    if text.count(".") > _MAX_DOTS:
        raise SBAError(f"it holds more than {_MAX_DOTS} full stops.")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = f". {WINDOWS_PATHS}" if "\\" in text else ""
        raise SBAError(f"not TOML: {error}{hint}") from None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text.replace("\xa0", " ").strip("\x1a\ufeff \r\n"))
    except (ValueError, RecursionError) as error:
        raise SBAError(f"not JSON: {error}") from None
