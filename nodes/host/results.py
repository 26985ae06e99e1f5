"""Making a node run again when a file that it saved has been deleted.

ComfyUI would answer from its cache, with "Saved" and no file.
"""

from collections import Counter
from pathlib import Path
from typing import Any

_saved: dict[Path, set[tuple[str, str]]] = {}  # the node class and the `name` that gave each file
_deletions = Counter[tuple[str, str]]()


def remember(node: str, name: str, path: Path) -> None:
    _saved.setdefault(path, set()).add((node, name))


def fingerprint(node: str, name: Any) -> int:
    """Count the deleted results of this node and name. A linked name, None, stands for any."""
    for path in [path for path in _saved if not path.exists()]:
        _deletions.update(_saved.pop(path))
    counts = _deletions.items()
    return sum(count for (by, named), count in counts if by == node and name in (None, named))
