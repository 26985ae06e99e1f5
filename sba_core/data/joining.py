"""Several datasets as one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..progress import Listener
from ..settings import DatasetSettings
from ..triggers import split_triggers
from .dataset import Dataset, Example
from .folder import check_epoch, read_dataset
from .listing import Skipped


def read_datasets(
    folders: Sequence[Path],
    settings: DatasetSettings,
    listener: Listener,
    regularisation: Path | None,
) -> Dataset:
    """Read and join the folders, with one regularisation folder for them all."""
    others = [regularisation] + [None] * (len(folders) - 1)
    pairs = zip(folders, others, strict=True)
    return join([read_dataset(folder, settings, listener, other) for folder, other in pairs])


def join(datasets: Sequence[Dataset]) -> Dataset:
    """Join datasets, each one's name before its files'. Pictures keep their own settings."""
    if len(datasets) == 1:
        return datasets[0]
    parts: list[tuple[str, Dataset]] = []
    taken: set[str] = set()
    for part in datasets:
        name = f"{part.name} ({len(taken) + 1})" if part.name in taken else part.name
        parts.append((f"{name}/" if name else "", part))
        taken |= {name} if name else {e.prefix.partition("/")[0] for e in part.everything}

    def renamed(kind: str) -> tuple[Example, ...]:
        return tuple(
            replace(e, prefix=prefix + e.prefix)
            for prefix, part in parts
            for e in getattr(part, kind)
        )

    skipped: list[Skipped] = []
    remarks: dict[str, list[str]] = defaultdict(list)
    for prefix, part in parts:
        skipped += [Skipped(prefix + file, reason) for file, reason in part.skipped]
        for remark, names in part.remarks.items():
            remarks[remark] += [prefix + name for name in names]
    first = datasets[0]
    triggers = split_triggers(",".join(part.settings.trigger for part in datasets))
    joined = Dataset(
        examples=renamed("examples"),
        regularisation=renamed("regularisation"),
        validation=renamed("validation"),
        skipped=tuple(skipped),
        remarks=remarks,
        settings=replace(first.settings, trigger=", ".join(triggers)),
        cache=first.cache,
        name="",
    )
    check_epoch(joined)
    return joined
