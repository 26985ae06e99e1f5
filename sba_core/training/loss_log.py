"""A run's losses as a CSV file that grows a row with each step."""

import csv
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..optim.recipe import rate_factor
from ..settings import TrainSettings


class LossLog:
    """It is written afresh when a run resumes, so no step is there twice."""

    def __init__(self, path: Path, settings: TrainSettings) -> None:
        self.path, self._settings, self._rows = path, settings, 0

    def catch_up(self, losses: Sequence[float], validation: Mapping[int, float]) -> None:
        """While a spreadsheet holds the file locked, the rows wait and the run goes on."""
        with suppress(OSError):
            with self.path.open("a" if self._rows else "w", encoding="ascii", newline="") as file:
                writer = csv.writer(file)
                if not self._rows:
                    writer.writerow(["step", "loss", "lr", "validation"])
                for step in range(self._rows, len(losses) + 1):
                    rate = step and self._settings.lr * rate_factor(step - 1, self._settings)
                    trained = (losses[step - 1], rate) if step else (None, None)
                    writer.writerow([step, *trained, validation.get(step)])
            self._rows = len(losses) + 1
