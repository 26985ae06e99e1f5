"""Finding the same picture twice, even resized or saved in another format."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .dataset import Example

_NEIGHBOURS = 32
_TOLERANCE = 0.03  # of a picture's contrast, at every point


def duplicates(examples: Sequence[Example]) -> list[list[str]]:
    """Group the names of like pictures. To stay linear, each meets those nearest in brightness."""
    names = defaultdict(list)
    for example in examples:
        names[example.look].append(example.name)
    if not names:
        return []
    groups = list(names.values())
    looks = np.frombuffer(bytes.fromhex("".join(names)), np.uint8).reshape(len(groups), -1)
    order = looks.sum(1).argsort(kind="stable")
    looks = looks[order].astype(np.int16)
    allowed = _TOLERANCE * np.ptp(looks.reshape(len(looks), -1, 3), axis=1).max(1)

    follows = list(range(len(looks)))  # alike looks lead to the same one

    def root(index: int) -> int:
        while follows[index] != index:
            follows[index] = follows[follows[index]]
            index = follows[index]
        return index

    for gap in range(1, min(_NEIGHBOURS + 1, len(looks))):
        alike = np.abs(looks[gap:] - looks[:-gap]).max(1) <= allowed[gap:]
        for index in np.flatnonzero(alike).tolist():
            follows[root(index + gap)] = root(index)
    merged: dict[int, list[str]] = defaultdict(list)
    for index, group in enumerate(order):
        merged[root(index)] += groups[group]
    return sorted(sorted(group) for group in merged.values() if len(group) > 1)
