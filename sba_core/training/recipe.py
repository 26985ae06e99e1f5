"""All that decides a run's result. A saved run is continued only where this is the same."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from ..adapter.stacked import UNetAdapter
from ..data.dataset import Dataset
from ..data.store import key_of
from ..settings import DatasetSettings, TrainSettings
from .backbone import Backbone
from .identity import identity
from .samples import Sample

Source = Dataset | Sequence[Sample]
Recipe = dict[str, Any]  # by the name that a user knows each part by; JSON


def with_steps(settings: TrainSettings, source: Source) -> TrainSettings:
    """Unless steps are set: more pictures get more of them, and each is seen less often."""
    if settings.steps:
        return settings
    pictures = len(source.examples if isinstance(source, Dataset) else source)
    views = max(400 * math.sqrt(pictures), 2 * pictures)
    views *= 2 if isinstance(source, Dataset) and source.regularisation else 1
    at_once = min(settings.batch_size, pictures) * settings.accumulation
    return replace(settings, steps=10 * math.ceil(views / at_once / 10))


def _content(source: Source | None) -> str:
    if not isinstance(source, Dataset):
        return identity([(s.latent, *s.text, s.sizes) for s in source or ()]).digest
    parts = source.examples, source.regularisation
    return key_of([[(e.pixels_key, e.mask_key, e.caption, e.repeats) for e in p] for p in parts])


def _starting_point(adapter: UNetAdapter) -> str:
    """A new adapter is known by its shapes and by the first signs that its seed gave."""
    if any(lora_B.any() for lora_B in adapter.lora_B):
        return identity(adapter.layer_tensors()).digest
    signs = adapter.lora_A[0].flatten()[:256].signbit().tolist()
    return key_of([layer.name for layer in adapter.layers], adapter.rank, adapter.bases, signs)


def recipe_of(
    backbone: Backbone,
    start: UNetAdapter,
    source: Source,
    validation: Dataset | None,
    settings: TrainSettings,
) -> Recipe:
    """Settings that only fit a run into memory are left out, so that they can be put right.

    Nothing in it depends on how a processor rounds, so a run can move to another machine.
    """
    schedule = backbone.schedule
    signal = [round(share, 3) for share in schedule.alphas_cumprod[::100].tolist()]
    return {
        **{s.name: getattr(settings, s.name) for s in settings.describe() if not s.fitting},
        **(asdict(source.settings) if isinstance(source, Dataset) else {}),
        "dataset": _content(source),
        "validation": _content(validation),
        "adapter": _starting_point(start),
        "model": key_of(backbone.unet_identity.digest, str(backbone.dtype)),
        "noise schedule": key_of(schedule.describe(), len(schedule), signal),
        "VAE": backbone.vae_identity.digest,
        "CLIP": backbone.clip_identity.digest,
    }


def differences(ours: Recipe, theirs: Recipe) -> list[str]:
    """A setting that a saved run lacks is newer than it, and was at its default."""
    defaults = asdict(TrainSettings()) | asdict(DatasetSettings())
    return [name for name, value in ours.items() if theirs.get(name, defaults.get(name)) != value]
