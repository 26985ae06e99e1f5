"""From `train`'s arguments to a Job. Whatever can be refused quickly is refused first."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from ..adapter.file import load_adapter
from ..adapter.stacked import UNetAdapter
from ..data.dataset import Dataset
from ..data.folder import read_dataset
from ..data.joining import read_datasets
from ..data.report import describe
from ..model.backbone import Backbone
from ..progress import Listener, log
from ..settings import (
    AdapterSettings,
    DatasetSettings,
    EpochSettings,
    ModelSettings,
    TrainSettings,
    WatchSettings,
    checked_settings,
)
from .arguments import PATHS, PathLike, check_arguments, paths_in
from .distributed import ProcessGroup
from .job import Job, with_steps
from .previews import check_samplers
from .samples import TrainingData
from .validation import hold_out


def _load_backbone(undo: ExitStack, model: Any, settings: ModelSettings) -> Backbone:
    if not isinstance(model, PATHS) and not hasattr(model, "components"):
        return model
    from ..diffusers.backbone import DiffusersBackbone  # which the nodes never need

    if isinstance(model, PATHS):
        return DiffusersBackbone.load(model, settings)
    return undo.enter_context(DiffusersBackbone.borrowing(model))


def load_job(
    undo: ExitStack,
    model: Any,
    dataset: PathLike | Sequence[PathLike] | TrainingData,
    output: Path,
    *,
    adapter: PathLike | UNetAdapter | None,
    validation: PathLike | Dataset | None,
    regularisation: PathLike | None,
    values: Mapping[str, Any],
    name: str,
    workflow: Mapping[str, str],
    group: ProcessGroup,
    listener: Listener,
) -> Job:
    """Check the settings and the output, read the pictures, and only then load the model."""
    values = checked_settings(values)
    datasets = dataset, regularisation, validation
    check_arguments(
        model, output, datasets=datasets, values=values, rank=group.rank, processes=group.size
    )
    settings, watch = TrainSettings.picked_from(values), WatchSettings.picked_from(values)
    settings = replace(settings, batch_size=settings.batch_size * group.size)
    shape, prepared = AdapterSettings.picked_from(values), DatasetSettings.picked_from(values)

    if folders := paths_in(dataset):
        others = Path(regularisation) if regularisation else None
        dataset = read_datasets(folders, prepared, listener, regularisation=others)
        log(listener, describe(dataset))
    if isinstance(validation, PATHS):
        validation = read_dataset(Path(validation), prepared, listener)
        log(listener, f"Held out:\n{describe(validation)}")
    if validation is None and isinstance(dataset, Dataset):
        validation = dataset.validation_split()
    dataset, held_out = cast(TrainingData, dataset), None
    if validation is None and settings.hold_out and isinstance(dataset, Dataset):
        dataset, held_out = hold_out(dataset)
    if isinstance(adapter, PATHS):
        adapter = load_adapter(adapter)

    backbone = _load_backbone(undo, model, ModelSettings.picked_from(values))
    check_samplers(watch, backbone)
    adapter = adapter or UNetAdapter.create(backbone.unet, shape, settings.seed)
    adapter.check_compatible(backbone.unet)
    job = Job(
        backbone=backbone,
        adapter=adapter.copy(),
        dataset=dataset,
        validation=validation or held_out,
        settings=with_steps(settings, dataset, EpochSettings.picked_from(values).epochs),
        watch=watch,
        output=output,
        name=name,
        workflow=workflow,
        group=group,
        listener=listener,
    )
    intervals = {"validate_every": watch.validate_every, "preview_every": job.preview_interval}
    group.check_same(job.resume_key | intervals)
    if held_out:
        job.note(f"Held out to validate on: {', '.join(e.name for e in held_out.examples)}.")
    return job
