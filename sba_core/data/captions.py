"""Caption files and the trigger word."""

import re
from pathlib import Path

import charset_normalizer

from ..errors import SBAError

SUFFIXES = (".txt", ".caption")
MAX_BYTES = 20_000


def read_caption(path: Path) -> str:
    """The file's text on one line, with the escapes that taggers put before brackets removed."""
    if path.stat().st_size > MAX_BYTES:
        raise SBAError(f"its caption {path.name} is larger than {MAX_BYTES} bytes; shorten it")
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise SBAError(f"its caption {path.name} is in an unknown encoding; save it as UTF-8")
    return " ".join(re.sub(r"\\([()])", r"\1", str(text)).split())


def with_trigger(caption: str, trigger: str) -> str:
    """Put the trigger first: the gates see only a caption's first 75 tokens."""
    if not trigger or re.match(rf"{re.escape(trigger)}(?!\w)", caption, re.IGNORECASE):
        return caption
    return f"{trigger}, {caption}" if caption else trigger
