"""The latents and conditioning of ComfyUI's own dataset nodes, as training samples."""

from collections.abc import Sequence
from typing import Any

import torch

from ...sba_core.errors import SBAError
from ...sba_core.model.backbone import Text
from ...sba_core.model.loss import Sample
from .prompts import words_of


def samples_of(model: Any, latents: Sequence[Any], conditioning: Sequence[Any]) -> list[Sample]:
    """Make a sample of each row, whether latents come one to an entry or batched by size."""
    if any(batch["samples"].ndim != 4 or batch["samples"].shape[1] != 4 for batch in latents):
        raise SBAError("These latents are not SDXL's. Encode the pictures with the model's VAE.")
    entries = [entry for group in conditioning for entry in group]
    if any(options.get("pooled_output") is None for _, options in entries):
        raise SBAError("The conditioning has no pooled text. Encode it with the model's CLIP.")
    rows = [row for batch in latents for row in batch["samples"]]
    texts = [
        (Text(*text), options)
        for context, options in entries
        for text in zip(context, options["pooled_output"].expand(len(context), -1), strict=True)
    ]
    if not rows or len(texts) not in (1, len(rows)):
        raise SBAError(
            f"There are {len(rows)} latents and {len(texts)} conditionings. "
            "Give one conditioning for each latent, or one for all."
        )

    def sample(row: Any, text: Text, options: dict[str, Any]) -> Sample:
        height, width = (8 * side for side in row.shape[1:])
        sizes = {"height": height, "width": width, "crop_h": 0, "crop_w": 0}
        sizes |= {"target_height": height, "target_width": width}
        latent = model.model.process_latent_in(row[None].float())[0]
        values = torch.tensor([options.get(*size) for size in sizes.items()])
        return Sample(latent, text, values, words=words_of(text.context[None], options))

    return [sample(row, *texts[index % len(texts)]) for index, row in enumerate(rows)]
