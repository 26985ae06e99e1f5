"""Reading a TOML or JSON file of settings."""

from pathlib import Path
from typing import Any

from ..data.documents import parse_json, parse_toml

_MAX_BYTES = 100_000


def read_file(path: Path) -> str:
    """Read a small text file in any of the encodings that captions may have."""
    from ..data.captions import read_text
    from ..data.listing import File

    return read_text(File(path.name, path, None), _MAX_BYTES)


def read_table(path: Path) -> dict[str, Any]:
    """Read a file as JSON if it starts with a brace, which TOML cannot, and else as TOML."""
    text = read_file(path)
    return dict(parse_json(text)) if text.lstrip().startswith("{") else parse_toml(text)
