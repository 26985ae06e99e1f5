"""Which of a sampler's conditionings open which locks.

Guidance multiplies whatever differs between the positive and the negative pass. An adapter that
acted on the positive alone would come out CFG times too strong, so the negative follows it.
"""

from collections.abc import Sequence
from typing import Any
from uuid import UUID, uuid4

from ...sba_core.adapter.lock import Lock

# Where and when a conditioning counts, and how much.
_EXTENT = (
    *("area", "mask", "mask_strength", "set_area_to_bounds", "strength", "default"),
    *("start_percent", "end_percent", "clip_start_percent", "clip_end_percent"),
)
Cond = dict[str, Any]


def _opened_by(cond: Cond, locks: Sequence[Lock]) -> frozenset[Lock]:
    return frozenset(lock for lock in locks if lock.opens(cond["cross_attn"]).any())


def follow_positives(
    conds: dict[str, list[Cond]], locks: Sequence[Lock]
) -> dict[UUID, frozenset[Lock]]:
    """Return the open locks, by conditioning.

    Where the positives differ, as when two regions name two triggers, the negative in `conds` is
    replaced by a copy for each of them.
    """
    texts = (cond for group in conds.values() for cond in group if "cross_attn" in cond)
    opened = {cond["uuid"]: _opened_by(cond, locks) for cond in texts}
    positives = [cond for cond in conds.get("positive", ()) if cond["uuid"] in opened]
    choices = {opened[cond["uuid"]] for cond in positives}
    for name in conds.keys() - {"positive"}:
        group = conds[name]
        if len(choices) > 1 and not any(key in cond for cond in group for key in _EXTENT):
            conds[name] = []
            for cond, positive in ((cond, positive) for cond in group for positive in positives):
                extent = {key: positive[key] for key in _EXTENT if key in positive}
                conds[name].append({**cond, **extent, "uuid": (uuid := uuid4())})
                opened[uuid] = opened[positive["uuid"]].union(opened.get(cond["uuid"], ()))
        else:
            for cond in group:
                opened[cond["uuid"]] = opened.get(cond["uuid"], frozenset()).union(*choices)
    return opened
