"""Whether each adapter acted in a job, and why not, for the loaders' cards.

A sampler whose result ComfyUI has cached does not run, and so says nothing. Reports are therefore
kept by the part of the workflow that leads to the sampler, and looked up once a job has ended.
"""

import logging
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...sba_core.data.cache import key_of
from ..host.sampling import Usage

_KEPT = 1000  # samplers
_reports: dict[str, dict[str, dict[str, Any]]] = {}  # by the signatures of sampler and adapter


def _signatures(prompt: dict[str, Any]) -> dict[str, str]:
    """Hash each node with all that leads to it. As in ComfyUI's cache, ids make no difference."""
    nodes = {key: node for key, node in prompt.items() if isinstance(node.get("inputs"), dict)}
    order = TopologicalSorter(
        {key: [v[0] for v in node["inputs"].values() if is_link(v)] for key, node in nodes.items()}
    )
    with suppress(CycleError):  # whose nodes cannot run, and are left out
        order.prepare()
    found: dict[str, str] = {}
    while ready := order.get_ready():
        for key in (key for key in ready if key in nodes):
            inputs = sorted(nodes[key]["inputs"].items())
            values = [(name, [found.get(v[0]), v[1]] if is_link(v) else v) for name, v in inputs]
            found[key] = key_of(nodes[key].get("class_type"), values)
        order.done(*ready)
    return found


def running_node() -> str:
    """Return the signature of the node that is running."""
    running, _ = PromptServer.instance.prompt_queue.get_current_queue_volatile()
    context = get_executing_context()
    return _signatures(running[0][2]).get(context.node_id, "") if context and running else ""


def _sentence(usage: Usage) -> str:
    triggers = " or ".join(repr(trigger[:60]) for trigger in usage.triggers[:5])
    return {
        "unlocked": "Acted.",
        "open": "Acted: the prompt has the trigger.",
        "shut": f"Did not act: the prompt lacks {triggers}.",
        "negative": f"Did not act: {triggers} is only in the negative prompt.",
        "unrouted": "Acted without looking for the trigger: the prompt's CLIP does not come from "
        "an SBA node.",
        "unreadable": "Acted without looking for the trigger: the conditioning was averaged or "
        "changed, so its words are unknown.",
    }[usage.state]


def report(origin: str, usage: Usage) -> None:
    """Record what the running sampler does with the adapter from the node of that signature."""
    text = _sentence(usage)
    if usage.notes or usage.state not in ("unlocked", "open"):
        logging.info("SBA: %s", " ".join([text, *usage.notes]))
    sampler, said = running_node(), {"state": usage.state, "text": text, "notes": usage.notes}
    _reports[sampler] = _reports.pop(sampler, {}) | {origin: said}
    if len(_reports) > _KEPT:
        del _reports[next(iter(_reports))]


def of_job(job: str) -> dict[str, Any]:
    """Return the reports of a running or ended job's samplers, and which workflow it is of."""
    queue = PromptServer.instance.prompt_queue
    running = [item for item in queue.get_current_queue_volatile()[0] if item[1] == job]
    ended = [entry["prompt"] for entry in queue.get_history(job).values()]
    if not (items := running or ended):
        return {"workflow": None, "nodes": [], "reports": []}
    _, _, prompt, extra, *_rest = items[0]
    signatures, workflow = _signatures(prompt), extra.get("extra_pnginfo", {}).get("workflow") or {}
    samplers = [found for each in set(signatures.values()) if (found := _reports.get(each))]
    reports = [
        {"node": node, **sampler[origin]}
        for node, origin in signatures.items()
        for sampler in samplers
        if origin in sampler
    ]
    return {"workflow": workflow.get("id"), "nodes": list(prompt), "reports": reports}
