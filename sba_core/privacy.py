"""Keeping the user's folders, and so their name, out of files that they will share."""

import json
import re
from contextlib import suppress
from typing import Any

# A drive, a network share, or a POSIX path of two parts or more. Paths hold spaces, so the
# match runs to the end of the line or quotation. A JPEG in base64 only looks like one.
_ABSOLUTE_PATH = re.compile(
    r"""(?:(?<!\w)[A-Za-z]:[\\/]|\\\\\w|file://|(?<![^\s"'(=,\[])(?<!base64,)~?/[\w.-]+/)[^\n"]*"""
)


def without_paths(value: Any) -> Any:
    """Return a copy of JSON-like data with every absolute path removed."""
    if isinstance(value, str):
        return _ABSOLUTE_PATH.sub("(path removed)", value)
    if isinstance(value, dict):
        return {without_paths(key): without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item) for item in value]
    return value


def metadata_without_paths(metadata: dict[str, str]) -> dict[str, str]:
    """Remove absolute paths. JSON values stay JSON, and a value with no path stays as it is."""

    def cleaned(text: str) -> str:
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            safe = json.dumps(without_paths(value))
            return text if safe == json.dumps(value) else safe
        return str(without_paths(text))

    return {without_paths(key): cleaned(text) for key, text in metadata.items()}
