"""What a trained adapter's file says about itself. None of it names a folder or a person."""

import base64
import io
import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from datetime import date
from statistics import mode

from PIL import Image

from ..adapter.stacked import UNetAdapter
from ..data.dataset import Dataset
from ..settings import TrainSettings
from .backbone import Backbone
from .recipe import Source

_THUMBNAIL = (256, 256)


def describe_run(
    backbone: Backbone, start: UNetAdapter, source: Source, settings: TrainSettings
) -> dict[str, str]:
    prepared = asdict(source.settings) if isinstance(source, Dataset) else {}
    trigger = prepared.pop("trigger", "").strip() or start.metadata.get("sba_trigger", "")
    if isinstance(source, Dataset):
        buckets = [example.framing.bucket for example in source.examples]
    else:
        buckets = [(8 * sample.latent.shape[2], 8 * sample.latent.shape[1]) for sample in source]
    width, height = mode(buckets)
    timesteps = backbone.schedule.between(settings.min_timestep, settings.max_timestep)
    return {
        "sba_trigger": trigger,
        "sba_base_model": backbone.name,
        "sba_recipe": json.dumps({**asdict(settings), **prepared}),
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.architecture": "stable-diffusion-xl-v1-base/sba",
        "modelspec.implementation": "ComfyUI-SBA",
        "modelspec.resolution": f"{width}x{height}",
        "modelspec.prediction_type": "v" if backbone.schedule.v_prediction else "epsilon",
        "modelspec.timestep_range": f"{timesteps[0]},{timesteps[-1]}",
        **({"modelspec.trigger_phrase": trigger} if trigger else {}),
    }


def picture_size(
    adapters: Sequence[UNetAdapter], width: int, height: int, usual: int = 1024
) -> tuple[int, int]:
    """A side that is 0 is the one that the first adapter was trained at, or else the usual one."""
    said = adapters[0].metadata.get("modelspec.resolution", "") if adapters else ""
    found = re.fullmatch(r"([0-9]{2,4})x([0-9]{2,4})", said)
    trained = map(int, found.groups()) if found else (usual, usual)
    sides = (asked or side for asked, side in zip((width, height), trained, strict=True))
    width, height = (min(max(side, 64), 4096) // 8 * 8 for side in sides)
    return width, height


def describe_file(title: str, step: int, preview: Image.Image | None) -> dict[str, str]:
    """The thumbnail is a generated picture, so that sharing a file shares none of the dataset's."""
    said = {"sba_steps": str(step), "modelspec.title": title}
    said["modelspec.date"] = date.today().isoformat()
    if preview:
        (small := preview.copy()).thumbnail(_THUMBNAIL)
        small.save(data := io.BytesIO(), "JPEG", quality=85)
        encoded = base64.b64encode(data.getvalue()).decode()
        said["modelspec.thumbnail"] = f"data:image/jpeg;base64,{encoded}"
    return said
