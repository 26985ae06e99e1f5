"""`train`: a whole run, from pictures to saved files. Run again, it goes on where it stopped."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..adapter.stacked import UNetAdapter
from ..data.dataset import Dataset
from ..errors import SBAError, is_out_of_memory
from ..files import exists_already
from ..memory.planner import check_fits
from ..progress import ConsoleBars, Listener, Progress, TrainingProgress, log
from .arguments import PathLike
from .batches import certain_shapes, mean_batch_size
from .checkpoint import Checkpointer
from .distributed import SINGLE_PROCESS, ProcessGroup
from .encode import encoded
from .finished import Finished, find_finished, reuse
from .inputs import load_job
from .job import Job
from .outputs import Outputs, TrainResult
from .previews import Previews
from .samples import Encoded, TrainingData
from .trainer import Trainer
from .validation import Validator

FITTING = "Fitting into memory"
_OUT_OF_MEMORY = "The card ran out of memory. Close other programs that use it."


@torch.inference_mode(False)
def train(
    model: Any,
    dataset: PathLike | Sequence[PathLike] | TrainingData,
    output: PathLike,
    *,
    adapter: PathLike | UNetAdapter | None = None,
    validation: PathLike | Dataset | None = None,
    regularisation: PathLike | None = None,
    listener: Listener | None = None,
    name: str = "",
    workflow: Mapping[str, str] | None = None,
    group: ProcessGroup = SINGLE_PROCESS,
    **settings: Any,
) -> TrainResult:
    """Train an adapter and save it. A stopped run resumes, and a finished one is not repeated.

    Args:
        model: An SDXL checkpoint, diffusers folder or Hugging Face id; a loaded diffusers
            pipeline, which is left as it was; or a host's `Backbone`.
        dataset: A folder of pictures and captions, another trainer's dataset file, or several.
        output: A new .safetensors file. No file is ever overwritten.
        adapter: An adapter or its file, to train a copy of. Default: a new one.
        validation: A folder of pictures to measure the loss on.
        regularisation: A folder of other pictures of the same kind of thing.
        listener: Gets the events of `sba_core.progress`, and cancels by raising. Default: bars.
        name: The run's name, for a caller that numbers its outputs. Default: the output's stem.
        workflow: Further metadata for the files.
        group: The processes that train together. Each must make this same call.
        **settings: Any of `sba train`'s, such as `steps` or `epochs`, `lr`, `trigger` and `rank`.
    """
    with ExitStack() as undo:
        job = load_job(
            undo,
            model,
            dataset,
            Path(output),
            adapter=adapter,
            validation=validation,
            regularisation=regularisation,
            values=settings,
            name=name or Path(output).stem,
            workflow=workflow or {},
            group=group,
            listener=listener or undo.enter_context(ConsoleBars()),
        )
        checkpointer = Checkpointer(job)
        return _earlier_result(job, checkpointer) or _run(undo, job, checkpointer)


def _earlier_result(job: Job, checkpointer: Checkpointer) -> TrainResult | None:
    """Return the result if the run has finished before, and refuse an output that is another's."""
    finished = find_finished(job) if job.group.is_main else None
    if job.group.broadcast(b"yes" if finished and not finished.unmet else b""):
        finished = finished or Finished(job.output, job.name, locked=False, unmet=[])  # a worker's
        result = reuse(job, finished)
        if checkpointer.saved_step and checkpointer.folder.path.name == finished.folder:
            with checkpointer.folder.locked():
                checkpointer.delete_states()  # which a kill has left
        return result
    if job.group.is_main and (output := checkpointer.output).exists():
        if checkpointer.saved_step:
            job.note(f"{output.name} is not this run's result, which will get a free number.")
        elif finished:
            raise SBAError(
                f"{finished.path.name} is this run's result, but with another "
                f"{' and '.join(finished.unmet)}. Choose another name to train it again."
            )
        else:
            raise exists_already(output)
    return None


def _run(undo: ExitStack, job: Job, checkpointer: Checkpointer) -> TrainResult:
    backbone, settings, folder = job.backbone, job.settings, checkpointer.folder
    undo.enter_context(folder.locked())
    outputs = Outputs(job, folder, checkpointer.output)
    outputs.reserve_room(checkpointer.saved_step)
    shapes = certain_shapes(backbone, job.dataset, settings.batch_size, job.group.size)
    check_fits(backbone, job.adapter, shapes, settings)
    job.note(f"Training for {settings.steps} steps, with {backbone.schedule.describe()}.")
    if job.group.size > 1:
        job.note(f"{job.group.size} processes share batches of {settings.batch_size}.")

    data, validator = _encode(undo, job, checkpointer.first_steps)
    outputs.note_triggers()
    trainer = Trainer(
        backbone,
        job.adapter.copy(),
        data,
        settings,
        validator=validator,
        group=job.group,
        listener=job.listener,
    )
    checkpointer.load(trainer)
    previews = Previews(job, folder, resumed_at=trainer.step, data=data)
    with _saving_on_interrupt(job, trainer, checkpointer, outputs, previews), trainer:
        previews.render(0)
        job.listener(Progress(FITTING, 0, 1))
        plan = trainer.prepare_unet()
        job.listener(Progress(FITTING, 1, 1))
        job.note(plan.describe(settings))
        outputs.metadata["sba_base_model_id"] = trainer.base_model_id
        step_times, overhead = _train_loop(job, trainer, checkpointer, outputs, previews)
        result = outputs.finish(trainer, previews, step_times, overhead)
    checkpointer.delete_states()
    return result


def _train_loop(
    job: Job, trainer: Trainer, checkpointer: Checkpointer, outputs: Outputs, previews: Previews
) -> tuple[list[float], float]:
    """Train to the last step. Return each step's seconds, and those of validating and saving."""
    assert trainer.validator is not None
    interval = job.watch.validate_every or trainer.validator.interval
    step_times, overhead = list[float](), 0.0
    _report(job, trainer)
    while True:
        step, started = trainer.step, time.perf_counter()
        if (step % interval == 0 or job.is_previewed(step)) and step not in trainer.validation:
            loss = trainer.validate()
            log(job.listener, f"Step {step}: the loss on {job.validated_on} is {loss:.4f}")
        outputs.log.catch_up(trainer.losses, trainer.validation)
        if checkpointer.is_due(step):
            checkpointer.save(trainer)
            outputs.draw_curve(trainer.losses, trainer.validation)
        overhead += time.perf_counter() - started

        if job.is_previewed(step):
            trainer.release_unet()  # the host samples in its ordinary way
            previews.render(step, outputs.adapter_with(trainer.weights()))
        if job.is_kept(step):
            outputs.save_step(trainer, previews)
        if trainer.step == job.settings.steps:
            return step_times, overhead

        started, loss = time.perf_counter(), trainer.train_step()
        step_times.append(time.perf_counter() - started)
        _report(job, trainer, loss)


def _report(job: Job, trainer: Trainer, loss: float | None = None) -> None:
    event = TrainingProgress(
        phase="Training",
        done=trainer.step,
        total=job.settings.steps,
        loss=loss,
        losses=trainer.losses,
        validation=trainer.validation,
    )
    job.listener(event)


def _encode(undo: ExitStack, job: Job, first_steps: int) -> tuple[Encoded, Validator]:
    """Encode the pictures and captions, and choose what to validate on.

    That is sized by `first_steps`, so that losses stay comparable when `steps` is raised.
    """
    backbone, settings = job.backbone, job.settings

    def encode(dataset: TrainingData, draws: int) -> Encoded:
        return undo.enter_context(encoded(backbone, dataset, draws, job.listener, job.group))

    data = encode(job.dataset, settings.steps * settings.accumulation * settings.batch_size)
    held_out = encode(job.validation.plain(), 1) if job.validation else data
    for note in dict.fromkeys([*data.left_out, *held_out.left_out]):
        job.note(note)
    return data, Validator(
        backbone,
        held_out.items,
        replace(settings, steps=first_steps),
        batch_size=mean_batch_size(data, settings.batch_size),
        use_all=held_out is not data,
    )


@contextmanager
def _saving_on_interrupt(
    job: Job, trainer: Trainer, checkpointer: Checkpointer, outputs: Outputs, previews: Previews
) -> Iterator[None]:
    """On a cancel or a failure, save the last whole step, say so, and let the error go on."""
    resumed_at = trainer.step
    try:
        yield
    except BaseException as error:
        said = []
        trainer.recover()
        if trainer.step > resumed_at:
            try:
                said += outputs.save_stopped(trainer, previews)
                checkpointer.save(trainer)
                said += outputs.save_best_so_far(trainer, previews)
            except SBAError as failure:
                said.append(f"Saving step {trainer.step} failed: {failure}")
        if checkpointer.saved_step:
            said.append(f"The same run continues from step {checkpointer.saved_step}.")
        if isinstance(error, SBAError) or is_out_of_memory(error):
            cause = str(error) if isinstance(error, SBAError) else _OUT_OF_MEMORY
            raise SBAError(" ".join([cause, *said])) from error
        if said:
            log(job.listener, " ".join(said))
        raise
