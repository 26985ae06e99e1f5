"""The resume key: all that decides a run's result. A saved run goes on only under the same."""

from dataclasses import asdict
from operator import attrgetter
from typing import Any

from ..adapter.stacked import UNetAdapter
from ..data.cache import key_of
from ..data.dataset import Dataset, Example
from ..data.wordings import has_markup
from ..model.backbone import Backbone
from ..model.hashing import hash_weights
from ..settings import DatasetSettings, TrainSettings
from .samples import TrainingData

ResumeKey = dict[str, Any]  # JSON, by the name that a user knows each part by
_VARIATION = "flip", "shuffle_tags", "tag_dropout", "keep_tags", "caption_variants"


def _hash_dataset(dataset: TrainingData | None) -> str:
    if not isinstance(dataset, Dataset):
        return hash_weights([(s.latent, *s.text, s.sizes) for s in dataset or ()]).digest
    variation, parts = attrgetter(*_VARIATION), (dataset.examples, dataset.regularisation)

    def facts(e: Example) -> tuple[object, ...]:
        is_plain = not has_markup(e.text) and variation(e.settings) == variation(dataset.settings)
        more = () if is_plain else (e.text, variation(e.settings))
        return e.pixels_key, e.mask_key, e.caption, e.repeats, *more

    return key_of([list(map(facts, part)) for part in parts])


def _hash_adapter(adapter: UNetAdapter) -> str:
    """Hash a trained adapter's weights, or a new one's shapes and the first signs of its seed."""
    if not adapter.is_new():
        return hash_weights(adapter.layer_tensors()).digest
    signs = adapter.lora_A[0].flatten()[:256].signbit().tolist()
    return key_of([layer.name for layer in adapter.layers], adapter.rank, adapter.bases, signs)


def resume_key_of(
    backbone: Backbone,
    adapter: UNetAdapter,
    settings: TrainSettings,
    *,
    dataset: TrainingData,
    validation: Dataset | None,
) -> ResumeKey:
    """Build the key. The settings for memory are left out, so that they can be put right.

    Nothing in it depends on how a processor rounds, so a run can move to another machine.
    """
    schedule = backbone.schedule
    signal = [round(share, 3) for share in schedule.alphas_cumprod[::100].tolist()]
    prepared = asdict(dataset.settings) if isinstance(dataset, Dataset) else {}
    prepared.pop("captions", None)  # the dataset's hash holds the captions themselves
    return {
        **{s.name: getattr(settings, s.name) for s in settings.describe() if not s.memory_only},
        **prepared,
        "dataset": _hash_dataset(dataset),
        "validation": _hash_dataset(validation),
        "adapter": _hash_adapter(adapter),
        "model": key_of(backbone.unet_hash.digest, str(backbone.dtype)),
        "noise schedule": key_of(schedule.describe(), len(schedule), signal),
        "VAE": backbone.vae_hash.digest,
        "CLIP": backbone.clip_hash.digest,
        **{name: part.digest for name, part in backbone.patch_hashes.items()},
    }


def digest_of(name: str, key: ResumeKey) -> str:
    """Return what names a run in its files' metadata, and in its folder's name."""
    return key_of(name, sorted(key.items()))


def differences(ours: ResumeKey, saved: ResumeKey) -> list[str]:
    """Name the parts that keep a saved run from going on as ours. More `steps` do not.

    A setting that the saved key lacks is newer than it, and was at its default. Any other part that
    it lacks was not recorded, and cannot be compared.
    """
    theirs = ours | asdict(TrainSettings()) | asdict(DatasetSettings()) | saved
    theirs["steps"] = max(theirs["steps"], ours["steps"])
    return [name for name, value in ours.items() if theirs[name] != value]
