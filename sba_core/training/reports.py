"""What a run reports of its losses: the log, the curves and the verdict."""

import csv
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from PIL import Image, ImageDraw

from ..drawing import ACCENT, BACKGROUND, write
from ..optim.schedule import lr_factor
from ..settings import TrainSettings
from .job import Job
from .run_folder import RunFolder

_WIDTH, _HEIGHT, _LEFT, _EDGE = 440, 300, 60, 26
_BINS = 50
_NOTICEABLE = 0.001  # the least change of the validation loss that counts, as a share of it
_SMOOTHING = 0.06  # the share of a curve, to each side, that a point is averaged over


class LossLog:
    """A CSV file that gains a row with each step. It is written afresh when a run resumes."""

    def __init__(self, folder: RunFolder, settings: TrainSettings) -> None:
        self.path, self._read_only = folder.path / "loss.csv", folder.read_only
        self._settings, self._rows = settings, 0

    def catch_up(self, losses: Sequence[float], validation: Mapping[int, float]) -> None:
        """Write the missing rows. While a spreadsheet holds the file, they wait."""
        if self._read_only:
            return
        with suppress(OSError):
            # Until the write is known to be whole, the next one starts afresh.
            rows, self._rows = self._rows, 0
            if rows > len(losses) + 1 or not self.path.exists():
                rows = 0
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a" if rows else "w", encoding="ascii", newline="") as file:
                writer = csv.writer(file)
                if not rows:
                    writer.writerows([["step", "loss", "lr", "validation"]])
                    writer.writerow([0, None, None, validation.get(0)])
                for step in range(max(rows, 1), len(losses) + 1):
                    lr = self._settings.lr * lr_factor(step - 1, self._settings)
                    writer.writerow([step, losses[step - 1], lr, validation.get(step)])
            self._rows = len(losses) + 1

    def read(self) -> tuple[list[float], dict[int, float]]:
        """Return the training and validation losses, or none if the file is gone or was edited."""
        with suppress(OSError, ValueError, csv.Error):
            _, *rows = csv.reader(self.path.read_text("ascii").splitlines())
            validation = {int(step): float(loss) for step, _, _, loss in rows if loss}
            return [float(loss) for _, loss, _, _ in rows[1:]], validation
        return [], {}


def has_improved(validation: Mapping[int, float], step: int) -> bool:
    """Whether that step's validation loss is noticeably below the first."""
    return step in validation and validation[step] < validation[0] * (1 - _NOTICEABLE)


def verdict(job: Job, validation: Mapping[int, float], best: Path | None) -> list[str]:
    """Say what a finished run's validation losses show, and no more than that."""
    before, after = validation[0], validation[job.settings.steps]
    trained = {step: loss for step, loss in validation.items() if step}
    best_step = min(trained, key=trained.__getitem__)
    lines = [f"Loss on {job.validated_on}: {before:.4f} before, {after:.4f} after"]
    if best:
        lines.append(
            f"The best was {trained[best_step]:.4f} at step {best_step}, saved as {best.name}"
        )
    if after > before * (1 + _NOTICEABLE):
        start = "the base model" if job.adapter.is_new() else "the adapter that it began from"
        lines.append(f"Worse than {start}: lower lr")
    elif not has_improved(validation, best_step):
        lines.append("By this loss nothing was learned: raise lr or steps")
    elif best_step == job.settings.steps and len(trained) > 1:
        lines.append(f"The last step was also the best of the {len(trained)} that were validated")
    return lines


def binned(losses: Sequence[float], bins: int) -> dict[int, float]:
    """The means of at most `bins` stretches, by the step at which each ends."""
    size = math.ceil(len(losses) / bins) or 1
    starts = range(0, len(losses), size)
    return {min(at + size, len(losses)): fmean(losses[at : at + size]) for at in starts}


def smoothed(means: Mapping[int, float]) -> dict[int, float]:
    values, reach = list(means.values()), math.ceil(len(means) * _SMOOTHING)
    for _ in range(2):  # after one pass, an outlier would still be a step up and a step down
        values = [fmean(values[max(at - reach, 0) : at + reach + 1]) for at in range(len(values))]
    return dict(zip(means, values, strict=True))


def loss_curve(
    losses: Sequence[float], validation: Mapping[int, float], steps: int, validated_on: str
) -> Image.Image:
    """Two charts, as the validation loss moves too little to be seen on the other's scale."""
    means = binned(losses, _BINS)
    image = Image.new("RGB", (2 * _WIDTH, _HEIGHT), BACKGROUND)
    image.paste(_chart(f"Training loss, in means of {min(means, default=1)}", means, steps, ACCENT))
    image.paste(_chart(f"Loss on {validated_on}", validation, steps, "#fb6"), (_WIDTH, 0))
    return image


def _chart(title: str, values: Mapping[int, float], steps: int, colour: str) -> Image.Image:
    image = Image.new("RGB", (_WIDTH, _HEIGHT), BACKGROUND)
    pen, right, bottom = ImageDraw.Draw(image), _WIDTH - _EDGE, _HEIGHT - _EDGE
    values = {step: value for step, value in values.items() if math.isfinite(value)}
    low, high = min(values.values(), default=0), max(values.values(), default=1)
    span = high - low or 1e-3
    write(image, (_LEFT, 5), title, colour)
    for share in (0, 0.25, 0.5, 0.75, 1):
        y = bottom - share * (bottom - _EDGE)
        pen.line([(_LEFT, y), (right, y)], "#444")
        write(image, (_LEFT - 6, y), f"{low + share * span:.4f}", anchor="rm")
    for step in {0, steps // 2, steps}:
        write(image, (_LEFT + step / steps * (right - _LEFT), bottom + 6), str(step), anchor="ma")
    points = [
        (_LEFT + step / steps * (right - _LEFT), bottom - (value - low) / span * (bottom - _EDGE))
        for step, value in values.items()
    ]
    pen.line(points, colour, 2)
    for point in points:
        pen.circle(point, 2, colour)
    return image
