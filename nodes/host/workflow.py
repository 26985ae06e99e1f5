"""The workflow that is stored in an adapter file."""

import json
from typing import Any

from comfy.cli_args import args

from ...sba_core.privacy import without_paths


def workflow_metadata(hidden: Any) -> dict[str, str]:
    if args.disable_metadata:
        return {}
    parts = {"prompt": hidden.prompt, "workflow": (hidden.extra_pnginfo or {}).get("workflow")}
    return {key: json.dumps(without_paths(part)) for key, part in parts.items() if part}
