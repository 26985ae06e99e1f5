"""Which model an adapter was trained on, in a form that tells a merge of it from another family."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .hashing import hash_weights

_LAYERS, _SIGNS = 8, 512
_RELATED = 0.9  # the share of signs that agree, as between weights whose cosine is 0.95
_MARKS = 32


def sampled_layers(names: Iterable[str]) -> list[str]:
    """Choose a few cross-attention layers from all over the UNet, by their diffusers names."""
    layers = sorted(name for name in names if name.endswith("attn2.to_q"))
    return layers[:: max(1, len(layers) // _LAYERS)][:_LAYERS]


def signs_of(weights: Iterable[Tensor]) -> str:
    """Return the signs of some values of each, in hex. No number format changes them."""
    rows = (weight.data.flatten() for weight in weights)
    signs = [row[:: max(1, len(row) // _SIGNS)][:_SIGNS].float().signbit().cpu() for row in rows]
    return np.packbits(torch.cat(signs).numpy()).tobytes().hex() if signs else ""


def mark_of(factors: Sequence[Tensor]) -> str:
    """Return a short digest of one layer of a LoRA or an SBA."""
    return hash_weights([t.data.flatten()[:256].float().signbit() for t in factors]).digest[:8]


class Lineage(NamedTuple):
    signs: str  # of the sampled layers, with any merges and LoRAs. Empty if they cannot be read
    marks: frozenset[str]  # of every layer of the LoRAs and SBAs on the model
    v_prediction: bool

    def as_metadata(self) -> dict[str, str]:
        metadata = {"sba_base_model_signs": self.signs}
        if self.marks:
            metadata["sba_trained_over"] = " ".join(sorted(self.marks)[:_MARKS])
        return metadata | {"modelspec.prediction_type": "v" if self.v_prediction else "epsilon"}

    def _agreement(self, signs: str) -> float:
        """Return the share of equal signs, or 1 if the two cannot be compared."""
        if not signs or len(signs) != len(self.signs) or set(signs) - set("0123456789abcdef"):
            return 1.0
        return 1 - (int(signs, 16) ^ int(self.signs, 16)).bit_count() / (4 * len(signs))

    def differences(self, metadata: Mapping[str, str]) -> list[str]:
        """Say what matters of how this model differs from the one that trained an adapter."""
        notes = []
        if self._agreement(metadata.get("sba_base_model_signs", "")) < _RELATED:
            name = metadata.get("sba_base_model", "")[:100] or "name not recorded"
            notes.append(f"It was trained on another family of checkpoint ({name}).")
        kinds = {"v": "v-prediction", "epsilon": "epsilon"}
        trained = kinds.get(metadata.get("modelspec.prediction_type", ""))
        if trained and trained != (used := kinds["v" if self.v_prediction else "epsilon"]):
            notes.append(f"It was trained for {trained}, and this model is {used}.")
        if not self.marks.issuperset(metadata.get("sba_trained_over", "").split()):
            notes.append("It was trained over a LoRA or an SBA that this model lacks.")
        return notes
