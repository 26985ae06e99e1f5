"""How often a lock is right on unseen prompts, beside the best that a gate could do."""

from collections.abc import Sequence
from itertools import islice, product

import torch
from transformers import AutoModel, AutoTokenizer

from sba_core.adapter.lock_probes import Reader, discriminants, make_lock
from sba_core.adapter.lock_prompts import pairs
from sba_core.model.backbone import Text

from .concepts import WORDINGS
from .judging import worded

_SCENES = (
    *("a corgi surfing a giant wave", "Tokyo alley, neon signs, reflections in puddles"),
    *("macro shot of a bee on lavender", "an elderly fisherman mending his net"),
    *("steampunk owl made of brass gears", "bowl of ramen, steam rising, top down"),
    *("vintage travel poster for Mars", "a lighthouse during a thunderstorm, long exposure"),
    *("blueprint of a submarine", "fashion editorial, silk dress, studio backdrop"),
    *("a yellow triangle", "one cyan cross, black background"),
)
_POOLED_PAIRS = 500


class GPT2:
    """A pretrained encoder that reads left to right and pools at the end, as CLIP does."""

    def __init__(self, name: str = "openai-community/gpt2") -> None:
        self._tokenizer, self._model = (
            AutoTokenizer.from_pretrained(name),
            AutoModel.from_pretrained(name),
        )

    def tokens(self, caption: str) -> list[int]:
        return self._tokenizer(" " + caption.lower()).input_ids

    def encode_text(self, caption: str) -> Text:
        ids = [self._tokenizer.eos_token_id, *self.tokens(caption)[:75], *self.tokens(".")]
        states = self._model(torch.tensor([ids]), output_hidden_states=True).hidden_states
        return Text(states[-2][0, torch.arange(77).clamp(max=len(ids) - 1)], states[-1][0, -1])


@torch.no_grad()
def rates(reader: Reader, triggers: Sequence[str]) -> dict[str, tuple[float, float]]:
    """The shares of prompts with the trigger that open, and of those without that do not."""
    right: dict[str, list[torch.Tensor]] = {"tokens": [], "pooled": []}
    for trigger in triggers:
        tests = [
            [reader.encode_text(worded(*each, word)) for each in product(WORDINGS, _SCENES)]
            for word in (trigger, "")
        ]
        context, pooled = (
            torch.stack([torch.stack([t[n] for t in row]) for row in tests]) for n in (0, 1)
        )
        lock = make_lock(reader, trigger)
        opened = (
            torch.stack([lock.opens(c) for c in context]) if lock else torch.ones(pooled.shape[:2])
        )

        taught = [prompt for pair in islice(pairs(trigger), _POOLED_PAIRS) for prompt in pair]
        rows = torch.stack([reader.encode_text(prompt).pooled for prompt in taught])
        (probe,) = discriminants(rows, (torch.arange(len(rows)) % 2)[None])
        by_gate = pooled @ probe[:-1] + probe[-1] > 0  # the two classes score 1 and -1
        for name, answers in (("tokens", opened), ("pooled", by_gate)):
            right[name].append((answers == torch.tensor([[True], [False]])).float().mean(1))
    return {name: tuple(torch.stack(each).mean(0).tolist()) for name, each in right.items()}
