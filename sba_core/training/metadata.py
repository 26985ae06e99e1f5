"""What a trained adapter's file says about itself. None of it names a folder or a person."""

import base64
import io
import json
from dataclasses import asdict
from datetime import date

from PIL import Image

from ..adapter.lock import with_lock
from ..data.dataset import Dataset
from .job import Job
from .samples import commonest_size

_THUMBNAIL = (256, 256)


def describe_run(job: Job) -> dict[str, str]:
    backbone, settings = job.backbone, job.settings
    prepared = asdict(job.dataset.settings) if isinstance(job.dataset, Dataset) else {}
    triggers = f"{job.adapter.metadata.get('sba_trigger', '')},{prepared.pop('trigger', '')}"
    width, height = commonest_size(job.dataset)
    timesteps = backbone.schedule.between(settings.min_timestep, settings.max_timestep)
    metadata = {
        **backbone.lineage.as_metadata(),
        "sba_base_model": backbone.name,
        "sba_recipe": json.dumps({**asdict(settings), **prepared}),
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.architecture": "stable-diffusion-xl-v1-base/sba",
        "modelspec.implementation": "ComfyUI-SBA",
        "modelspec.resolution": f"{width}x{height}",
        "modelspec.timestep_range": f"{timesteps[0]},{timesteps[-1]}",
    }
    return with_lock(metadata, triggers, locked=job.watch.lock_to_trigger)


def describe_file(title: str, step: int, preview: Image.Image | None) -> dict[str, str]:
    """Return one file's metadata. Its thumbnail is generated, so no dataset picture is shared."""
    said = {"sba_steps": str(step), "modelspec.title": title}
    said["modelspec.date"] = date.today().isoformat()
    if preview:
        (small := preview.copy()).thumbnail(_THUMBNAIL)
        small.save(data := io.BytesIO(), "JPEG", quality=85)
        encoded = base64.b64encode(data.getvalue()).decode()
        said["modelspec.thumbnail"] = f"data:image/jpeg;base64,{encoded}"
    return said
