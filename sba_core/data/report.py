"""What a dataset holds, in words and as JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ..triggers import is_trigger, names_a_trigger
from .dataset import NOT_UNICODE, Dataset, Example
from .duplicates import duplicates
from .listing import folder_of
from .wordings import first_wording

HEAVY_CROP = 0.2  # of a picture's area
_NAMED, _FOLDERS, _TAG_WORDS = 8, 100, 4


def _some(names: Sequence[str], separator: str = ", ", most: int = _NAMED) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return separator.join(names[:most]) + more


def _shares(examples: Sequence[Example], epoch: int) -> list[str]:
    """Name each folder with its share of an epoch, the largest first."""
    draws = Counter[str]()
    for example in examples:
        draws[folder_of(example.name) or "(top)"] += example.repeats
    return [f"{folder} {100 * count / epoch:.3g}%" for folder, count in draws.most_common()]


def _tally(kinds: Iterable[str]) -> str:
    return _some([f"{count} {kind}" for kind, count in Counter(kinds).most_common()])


def describe(dataset: Dataset) -> str:
    """Write the report: only lines with something to say, and one for every skipped file."""
    examples, everything = dataset.examples, dataset.everything
    lines = [f"Pictures: {len(examples)}"]
    if dataset.regularisation:
        lines.append(f"Regularisation pictures: {len(dataset.regularisation)}")
    if dataset.validation:
        lines.append(f"Validation pictures: {len(dataset.validation)}")
    lines.append("Buckets: " + _tally("at {}x{}".format(*e.framing.bucket) for e in everything))
    if (epoch := sum(example.repeats for example in examples)) > len(examples):
        repeats = _tally(f"x {example.repeats}" for example in examples)
        lines.append(f"Repeats: {repeats}, so {epoch} in an epoch")
    if len(shares := _shares(examples, epoch)) > 1:
        lines.append(f"Share of an epoch: {_some(shares, most=_FOLDERS)}")
    if masked := sum(example.mask is not None for example in everything):
        lines.append(f"With a mask: {masked}")
    if bare := [example for example in everything if not example.captioned]:
        instead = _some(list(dict.fromkeys(f'"{example.caption}"' for example in bare)))
        names = _some([example.name for example in bare])
        lines.append(f"Without a caption: {len(bare)} ({names}), trained with {instead}")
    if tag := shared_first_tag(dataset):
        lines.append(f'Every caption starts with "{tag}". As trigger, it would lock the adapter')
    if copies := [_some(group, " = ") for group in duplicates(everything)]:
        lines.append(f"Duplicates or nearly so, all trained: {len(copies)} ({_some(copies, '; ')})")
    alternatives = [example.name for example in everything if "\n" in example.text]
    heavy = [f"{e.name} loses {e.framing.lost:.0%}" for e in everything if is_cropped_heavily(e)]
    remarks = {"With alternative captions, taken in turn": alternatives, "Heavily cropped": heavy}
    for remark, files in (remarks | dataset.remarks).items():
        if files:
            most = len(files) if remark == NOT_UNICODE else _NAMED
            lines.append(f"{remark}: {len(files)} ({_some(files, most=most)})")
    lines += [f"Skipped {file}: {reason}" for file, reason in dataset.skipped]
    # A name that is not valid Unicode could not be sent to the page.
    return "\n".join(lines).encode(errors="replace").decode()


def shared_first_tag(dataset: Dataset) -> str:
    """Return the short tag that all the captions start with, unless it is a trigger already."""
    tags = [first_wording(example.text).partition(",")[0].strip() for example in dataset.examples]
    if len(tags) < 2 or not 0 < len(tags[0].split()) <= _TAG_WORDS:
        return ""
    shared = all(tag == tags[0] or is_trigger(tag, tags[0]) for tag in tags)
    return tags[0] if shared and not names_a_trigger(tags[0], dataset.settings.trigger) else ""


def is_cropped_heavily(example: Example) -> bool:
    return example.framing.lost > HEAVY_CROP


def as_json(dataset: Dataset) -> dict[str, Any]:
    def listed(examples: Sequence[Example]) -> list[dict[str, Any]]:
        return [
            {"file": e.name, "caption": e.caption, "bucket": e.framing.bucket, "repeats": e.repeats}
            for e in examples
        ]

    found = {"images": listed(dataset.examples), "skipped": [s._asdict() for s in dataset.skipped]}
    if dataset.regularisation:
        found["regularisation"] = listed(dataset.regularisation)
    if dataset.validation:
        found["validation"] = listed(dataset.validation)
    return found
