"""Keeping the user's folders, and so their name, out of files that they will share."""

import re
from typing import Any

# A drive, a network share, or a POSIX path of two parts or more. Paths hold spaces, so the
# match runs to the end of the line or quotation.
_ABSOLUTE_PATH = re.compile(
    r"""(?:(?<!\w)[A-Za-z]:[\\/]|\\\\\w|file://|(?<![^\s"'(=,\[])~?/[\w.-]+/)[^\n"]*"""
)


def without_paths(value: Any) -> Any:
    """A copy of JSON-like data with every absolute path removed."""
    if isinstance(value, str):
        return _ABSOLUTE_PATH.sub("(path removed)", value)
    if isinstance(value, dict):
        return {without_paths(key): without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item) for item in value]
    return value
