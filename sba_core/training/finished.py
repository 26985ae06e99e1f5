"""Using the file of a run that has finished before, in place of training it again."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..adapter import lock
from ..adapter.file import CHECKSUM_KEY, ORIGIN_KEY, load_adapter, read_metadata, verify_file
from ..adapter.stacked import UNetAdapter
from ..errors import SBAError
from .job import Job
from .outputs import Outputs, TrainResult, asked_for
from .previews import Previews
from .reports import loss_curve, verdict
from .run_folder import RunFolder, folder_name


class Finished(NamedTuple):
    path: Path
    folder: str  # the name of its run's folder
    locked: bool
    unmet: list[str]  # settings that are asked for now, and that it was trained without


def _origin(metadata: dict[str, str]) -> dict[str, Any]:
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        return dict(json.loads(metadata[ORIGIN_KEY]))
    return {}


def find_finished(job: Job) -> Finished | None:
    """Return the file that holds this run's last step, preferring one that suits every setting."""
    backbone = job.backbone
    hashes = (
        backbone.unet_hash,
        backbone.vae_hash,
        backbone.clip_hash,
        *backbone.patch_hashes.values(),
    )
    if not all(part.complete for part in hashes):  # the model could have changed unseen
        return None
    found, ours = [], (job.digest, str(job.settings.steps))
    for path in sorted(job.output.parent.glob("*.safetensors")):
        if not re.fullmatch(rf"{re.escape(job.name)}(_[0-9]+)*", path.stem):
            continue
        origin = _origin(metadata := read_metadata(path))
        is_copy = CHECKSUM_KEY in metadata and not origin  # as SBA Save makes
        if is_copy or (metadata.get("sba_run"), metadata.get("sba_steps")) != ours:
            continue
        folder = str(origin.get("folder"))
        if not re.fullmatch(rf"{re.escape(job.name)}(_[0-9]+)?_run_[0-9a-f]{{8}}", folder):
            folder = folder_name(path.stem, job.digest)
        asked = asked_for(job).items()
        unmet = [name for name, value in asked if value and origin.get(name, value) != value]
        with suppress(SBAError):  # a damaged file is no result
            verify_file(path)
            found.append(Finished(path, folder, lock.KEY in metadata, unmet))
    wanted = job.watch.lock_to_trigger
    return min(found, key=lambda f: (bool(f.unmet), f.locked != wanted), default=None)


def _with_lock_changed(job: Job, finished: Finished, outputs: Outputs) -> UNetAdapter | None:
    """Return the finished adapter with the lock that is asked for, or None if it has that."""
    if finished.locked == (lock.KEY in outputs.metadata):
        return None
    if job.output.exists():
        state, wanted = ("locked", "off") if finished.locked else ("not locked", "on")
        raise SBAError(
            f"{finished.path.name} is this run's result, and is {state}. To change that without "
            f"training, use: sba edit {finished.path.name} --lock {wanted} --output NEW.safetensors"
        )
    adapter = load_adapter(finished.path)
    triggers = outputs.metadata["sba_trigger"]
    adapter.metadata = lock.with_lock(adapter.metadata, triggers, locked=not finished.locked)
    return adapter


def reuse(job: Job, finished: Finished) -> TrainResult:
    """Return the finished run's result, with the previews and the lock that are asked for now."""
    folder = RunFolder(job.output.with_name(finished.folder), job.note, not job.group.is_main)
    outputs, steps = Outputs(job, folder, job.output), job.settings.steps
    path, adapter = finished.path, job.adapter
    lines = [f"{path.name} is the finished result of this same run, so nothing was trained."]
    previews = Previews(job, folder, resumed_at=steps)
    if job.group.is_main:
        if changed := _with_lock_changed(job, finished, outputs):
            path = outputs.save_adapter(changed, steps, ending="", thumbnail=None)
            lines.append(f"Saved {path.name}, with the lock changed")
        adapter = load_adapter(path)
    previews.render(0)
    previews.render(steps, adapter)
    losses, validation = outputs.log.read()
    best = finished.path.with_stem(f"{finished.path.stem}_best")
    has_best = read_metadata(best).get("sba_run") == job.digest
    if {0, steps} <= validation.keys():
        lines += verdict(job, validation, best if has_best else None)
    return TrainResult(
        adapter=adapter,
        path=path,
        best=best if has_best else path,
        losses=losses,
        validation=validation,
        previews=previews.sheet(),
        curve=loss_curve(losses, validation, steps, job.validated_on),
        summary="\n".join(lines),
        notes=job.notes,
        reused=True,
    )
