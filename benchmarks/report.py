"""The benchmark's results as Markdown, to paste."""

from collections.abc import Iterable, Mapping
from statistics import median

from .applying import Sampling
from .models import Case
from .turn import Result


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _gb(size: int | None) -> str:
    return "" if size is None else f"{size / 1e9:.2f}"


def training_table(results: Mapping[str, Result], reference: str) -> str:
    """Speed is relative to `reference`, or without it to the slowest trainer."""
    times = {name: result.median for name, result in results.items() if result.median}
    if times and reference not in times:
        reference = max(times, key=times.__getitem__)

    def row(name: str, result: Result) -> list[str]:
        if name not in times:
            return [name, result.failure, "", "", "", "", ""]
        return [
            name,
            f"{times[name]:.3g}",
            f"{min(result.seconds):.3g} to {max(result.seconds):.3g}",
            f"{times[reference] / times[name]:.2f}x",
            _gb(result.peak_bytes),
            _gb(result.predicted_bytes),
            f"{result.operations:,}",
        ]

    header = ["Trainer", "s a step", "Range", "Speed", "Peak GB", "Predicted", "Ops"]
    return table(header, (row(*item) for item in results.items()))


def sampling_table(results: Mapping[Case, Sampling]) -> str:
    def row(case: Case, result: Sampling) -> list[str]:
        (bare, adapted), (few, more) = map(median, result.seconds), result.operations
        added = f"{adapted / bare - 1:+.1%}"
        return [str(case), f"{bare:.3g}", f"{adapted:.3g}", added, f"{few:,}", f"{more - few:+,}"]

    header = ["A UNet call in sampling", "s", "With an SBA", "Time", "Ops", "With an SBA"]
    return table(header, (row(*item) for item in results.items()))
