"""Generating with adapters, to the pictures that ComfyUI's KSampler gives with euler and simple."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import count

from PIL import Image

from ..adapter.stacked import UNetAdapter
from ..errors import SBAError
from ..model.backbone import Sampling
from ..model.numerics import nan_remedy
from ..model.sampler import as_image, picture_size
from ..progress import Listener, Progress, log
from ..settings import SampleSettings, SteerSettings
from .api import apply_adapter
from .backbone import DiffusersBackbone


def pictures(
    backbone: DiffusersBackbone,
    adapters: Sequence[tuple[UNetAdapter, float]],
    settings: SampleSettings,
    steering: SteerSettings,
    listener: Listener,
) -> Iterator[Image.Image]:
    """Yield a picture for each seed. The adapters come with their strengths."""
    if "embedding:" in settings.prompt + settings.negative:
        log(listener, "This command loads no embeddings, so embedding:NAME is read as plain text.")
    positive, negative = map(backbone.encode_prompt, (settings.prompt, settings.negative))
    applying = [adapter for adapter, _ in adapters]
    size = picture_size(applying, settings.width, settings.height, usual=backbone.usual_side)
    how, calls = Sampling(size, settings.seed, settings.steps, settings.cfg), count(1)

    def tick() -> None:
        listener(Progress("Sampling", next(calls), how.calls * settings.pictures))

    with ExitStack() as applied:
        for adapter, strength in adapters:
            for note in backbone.lineage.differences(adapter.metadata):
                log(listener, f"About an adapter: {note}")
            options = asdict(steering) | {"force_open": True}
            handle = applied.enter_context(
                apply_adapter(backbone.unet.module, adapter, strength, **options)
            )
            if not (steering.force_open or adapter.acts_on(settings.prompt)):
                handle.remove()
                trigger = adapter.metadata["sba_trigger"][:100]
                log(listener, f"The prompt lacks {trigger!r}, so that adapter does nothing.")
        for seed in settings.seeds:
            pixels = backbone.sample_image(None, positive, negative, how._replace(seed=seed), tick)
            if pixels.isnan().any():
                remedy = nan_remedy("Lower the strength", backbone.dtype)
                raise SBAError(f"The picture is not made of numbers. {remedy}")
            yield as_image(pixels)
