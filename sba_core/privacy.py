"""Keeping the user's folders, and so their name, out of files that they will share."""

import json
import os
import re
from contextlib import suppress
from typing import Any

# A drive, a network share, a home folder, or a POSIX path's first folder.
_PATH_START = re.compile(
    r"""(?<!\w)[A-Za-z]:[\\/][^\s\\/()]|\\\\\w[\w.$-]*\\|file://"""
    r"""|(?<![^\s"'(=,\[])(?<!base64,)(?:~/[\w.-]+/|(?P<top>/[\w.-]+)/)"""
)
_REST_OF_PATH = re.compile(r'[^\n"]*')  # paths hold spaces, so to the end of the line or quotation
_HOMES = "/home", "/Users"
_TRIGGER_KEYS = "sba_trigger", "modelspec.trigger_phrase"


def _without_paths_in(text: str) -> str:
    kept, at = [], 0
    for start in _PATH_START.finditer(text):
        top = start["top"]  # "/r/pics" is no path, unless this machine has a folder /r
        if start.start() >= at and (not top or top in _HOMES or os.path.isdir(top)):  # noqa: PTH112
            rest = _REST_OF_PATH.match(text, start.end())
            kept.append(text[at : start.start()])
            at = rest.end() if rest else len(text)
    return "(path removed)".join([*kept, text[at:]])


def without_paths(value: Any) -> Any:
    """Return JSON-like data without absolute paths. Nodes that encode a prompt stay as they are."""
    if isinstance(value, str):
        return _without_paths_in(value)
    if isinstance(value, dict):
        if "TextEncode" in str(value.get("class_type") or value.get("type")):
            return value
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

    return {
        without_paths(key): text if key in _TRIGGER_KEYS else cleaned(text)
        for key, text in metadata.items()
    }
