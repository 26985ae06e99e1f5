"""A prompt's text: the weights in it, and remembering which text an encoding came from."""

import re
from collections.abc import Sequence

import torch
from blake3 import blake3
from torch import Tensor

CHUNK = 77  # tokens that CLIP encodes at a time, with the marks for the start and the end
_REMEMBERED = 50_000  # encodings
_SIDES = re.compile(r"\\[()]|[()]")
_WEIGHT = re.compile(r":\s*([-+]?(?:\d{1,20}\.?\d{0,20}|\.\d{1,20}))\s*$")


def weighted_parts(prompt: str) -> list[tuple[str, float]]:
    r"""Split a prompt as ComfyUI does: `(a)` counts 1.1 times, `(a:1.3)` 1.3, and `\(` is text."""
    closing, opened = {}, []
    for side in _SIDES.finditer(prompt):
        if side[0] == "(":
            opened.append(side.start())
        elif side[0] == ")" and opened:
            closing[opened.pop()] = side.start()

    parts, weights, at = [], [1.0], 0
    text_ends: dict[int, int] = {}  # by closing bracket: where the text before its weight ends
    for bracket in sorted([*closing, *closing.values()]):
        parts.append((prompt[at : text_ends.get(bracket, bracket)], weights[-1]))
        at = bracket + 1
        if bracket not in closing:
            weights.pop()
        elif stated := _WEIGHT.search(prompt, max(at + 1, closing[bracket] - 50), closing[bracket]):
            weights.append(float(stated[1]))
            text_ends[closing[bracket]] = stated.start()
        else:
            weights.append(1.1 * weights[-1])
    parts.append((prompt[at:], 1.0))
    return [(re.sub(r"\\([()])", r"\1", text), weight) for text, weight in parts if text]


def _digests(context: Tensor) -> tuple[bytes, ...]:
    """Hash each chunk of [tokens, width]. A chunk of zeros gets the empty string."""
    values = context.detach().to("cpu", torch.float32) + 0.0  # which turns -0 into 0
    chunks = values.contiguous().split(CHUNK)
    return tuple(blake3(c.numpy().tobytes()).digest(16) if c.any() else b"" for c in chunks)


class PromptMemory:
    """Knows encoded prompts by their content, and so also after they are joined or copied."""

    def __init__(self) -> None:
        self._texts: dict[
            tuple[bytes, ...], frozenset[str]
        ] = {}  # the least recently encoded first

    def remember(self, context: Tensor, texts: Sequence[str]) -> None:
        """Note that [tokens, width] was encoded from these texts, one for each text encoder."""
        key = _digests(context)
        self._texts[key] = self._texts.pop(key, frozenset()).union(texts)
        if len(self._texts) > _REMEMBERED:
            del self._texts[next(iter(self._texts))]

    def read(self, context: Tensor) -> list[str] | None:
        """Return the texts of a run of whole encodings, or None if any part of it is unknown."""
        digests = _digests(context)
        # By a number of leading chunks: their texts. Two prompts may share their first chunks.
        texts_up_to: dict[int, frozenset[str]] = {0: frozenset()}
        for end in range(1, len(digests) + 1):
            for start in list(texts_up_to):
                key = digests[start:end]
                texts = frozenset() if key == (b"",) else self._texts.get(key)
                if texts is not None:
                    texts_up_to[end] = texts_up_to[start] | texts
                    break
        texts = texts_up_to.get(len(digests))
        return None if texts is None else sorted(texts)
