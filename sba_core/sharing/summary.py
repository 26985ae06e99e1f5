"""What the page shows of an adapter file. All of it is the file's word, and untrusted."""

import base64
import io
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from ..adapter import lock
from ..adapter.file import read_header

_LONGEST = 1000  # characters
_THUMBNAIL_CHARACTERS, _THUMBNAIL_SIDE = 2_000_000, 2048


def _thumbnail(url: str) -> str:
    """Keep only a small picture that is in the file itself, so that showing it contacts nobody."""
    kind, _, encoded = url[:_THUMBNAIL_CHARACTERS].partition(";base64,")
    with suppress(OSError, ValueError, Image.DecompressionBombError):
        data = io.BytesIO(base64.b64decode(encoded, validate=True))
        with Image.open(data, formats=["JPEG", "PNG", "WEBP"]) as image:
            if kind.startswith("data:image/") and max(image.size) <= _THUMBNAIL_SIDE:
                return f"data:{image.get_format_mimetype()};base64,{encoded}"
    return ""


def summary_of(path: Path) -> dict[str, Any]:
    header = read_header(path)
    keys = "sba_trigger", "sba_base_model", "sba_steps", "modelspec.title", "modelspec.date"
    trigger, base, steps, title, date = (header.metadata.get(key, "")[:_LONGEST] for key in keys)
    origin = [title, base and f"trained on {base}", date]
    return {
        "thumbnail": _thumbnail(header.metadata.get("modelspec.thumbnail", "")),
        "trigger": trigger,
        "locked": bool(lock.lock_of(header.metadata)),
        "rank": header.rank,
        "bases": header.bases,
        "base_model": base,
        "steps": steps,
        "origin": ", ".join(filter(None, origin)),
        "has_workflow": bool(workflow_in(header.metadata)),
    }


def workflow_in(metadata: dict[str, str]) -> str:
    """Return the workflow, or else the prompt of a run through the API, which also opens."""
    return metadata.get("workflow") or metadata.get("prompt", "")
