"""Which locks are open for each of a sampler's conditionings."""

from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID, uuid4

from ...sba_core.adapter.lock import Lock, Prompt

# Where and when a conditioning counts, and how much.
_EXTENT = (
    *("area", "mask", "mask_strength", "set_area_to_bounds", "strength", "default"),
    *("start_percent", "end_percent", "clip_start_percent", "clip_end_percent"),
)
Cond = dict[str, Any]


def assign_locks(
    conds: dict[str, list[Cond]], positives: Mapping[UUID, Prompt], locks: Sequence[Lock]
) -> dict[UUID, frozenset[Lock]]:
    """Return the open locks by conditioning, given the words of the positive ones.

    Where the positives differ, as when two regions name two triggers, each other conditioning in
    `conds` is replaced by a copy for each of them.
    """
    opened = {
        uuid: frozenset(lock for lock in locks if lock.opens(words))
        for uuid, words in positives.items()
    }
    choices = set(opened.values())
    for name in conds.keys() - {"positive"}:
        group = conds[name]
        if len(choices) > 1 and not any(key in cond for cond in group for key in _EXTENT):
            conds[name] = []
            for cond, positive in ((c, p) for c in group for p in conds["positive"]):
                extent = {key: positive[key] for key in _EXTENT if key in positive}
                conds[name].append({**cond, **extent, "uuid": (uuid := uuid4())})
                opened[uuid] = opened[positive["uuid"]]
        elif choices:
            opened |= {cond["uuid"]: frozenset().union(*choices) for cond in group}
    return opened
