"""A CLIP that remembers the words of what it encodes, so that a lock can read them in the sampler.

A CLIP's clones share its tokenizer and its encoder, so those are what is replaced: by shallow
copies, with one method of their own each. No class is changed, and no other CLIP is affected.
"""

import copy
from itertools import takewhile
from typing import Any

from comfy.sdxl_clip import SDXLClipModel

from ...sba_core.adapter.lock import Prompt
from ...sba_core.errors import SBAError
from ...sba_core.model.prompts import PromptMemory

ROUTED = "sba_routed"  # marks what such a CLIP has encoded, and the MODEL that came with it
WORDS = "sba_words"  # in a conditioning that the pack makes for itself: its Prompt
_END = 49407  # CLIP's token
_TOKENISED = 256  # texts that are kept between tokenising and encoding

_memory = PromptMemory()


def _ids(chunks: Any) -> tuple[int, ...]:
    """Return the tokens of the words, without the marks, the padding and any embeddings."""
    rows = ((token for token, *_ in chunk[1:] if isinstance(token, int)) for chunk in chunks)
    return tuple(token for row in rows for token in takewhile(_END.__ne__, row))


def remembering(clip: Any) -> Any:
    """Return a clone whose prompts the locks can read. It encodes to the same values."""
    if not isinstance(clip.cond_stage_model, SDXLClipModel):
        raise SBAError("This CLIP is not SDXL's pair of text encoders. Use the model's own.")
    clip = clip.clone()
    if hasattr(clip.cond_stage_model, ROUTED):
        return clip
    tokenizer, encoder = clip.tokenizer, clip.cond_stage_model
    typed: dict[tuple[int, ...], str] = {}  # as tokens cannot tell "zwx2" from "zwx 2"

    def tokenize_with_weights(text: str, *args: Any, **kwargs: Any) -> Any:
        tokens = tokenizer.tokenize_with_weights(text, *args, **kwargs)
        if len(typed) > _TOKENISED:
            typed.clear()
        typed[_ids(tokens["g"])] = text
        return tokens

    def encode_token_weights(tokens: Any) -> Any:
        context, pooled, *extras = encoder.encode_token_weights(tokens)
        both = {_ids(tokens[name]) for name in ("g", "l")}
        texts = [typed.get(ids) or tokenizer.clip_l.tokenizer.decode(ids) for ids in both]
        for row in context:
            _memory.remember(row, texts)
        return context, pooled, {**(extras[0] if extras else {}), ROUTED: True}

    clip.tokenizer, clip.cond_stage_model = copy.copy(tokenizer), copy.copy(encoder)
    clip.tokenizer.tokenize_with_weights = tokenize_with_weights
    vars(clip.cond_stage_model).update({"encode_token_weights": encode_token_weights, ROUTED: True})
    return clip


def words_of(context: Any, extras: dict[str, Any], model_is_routed: bool = False) -> Prompt:
    """Return the texts that a conditioning [b, tokens, width] was encoded from, if all are known.

    Without a routed CLIP none are, even if an earlier workflow happens to have encoded the same.
    """
    if WORDS in extras:
        return extras[WORDS]
    if not (model_is_routed or extras.get(ROUTED)):
        return None
    rows = [_memory.read(row) for row in context]
    return None if None in rows else [text for row in rows for text in row or ()]
