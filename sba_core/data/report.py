"""What a dataset holds, in words and as JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ..triggers import is_trigger, names_a_trigger
from .dataset import Dataset, Example
from .duplicates import duplicates

HEAVY_CROP = 0.2  # of a picture's area
_NAMED, _TAG_WORDS = 8, 4


def _some(names: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return separator.join(names[:_NAMED]) + more


def _tally(kinds: Iterable[str]) -> str:
    return _some([f"{count} {kind}" for kind, count in Counter(kinds).most_common()])


def describe(dataset: Dataset) -> str:
    """Write the report: only lines with something to say, and one for every skipped file."""
    examples, everything = dataset.examples, dataset.everything
    lines = [f"Pictures: {len(examples)}"]
    if dataset.regularisation:
        lines.append(f"Regularisation pictures: {len(dataset.regularisation)}")
    lines.append("Buckets: " + _tally("at {}x{}".format(*e.framing.bucket) for e in everything))
    if (epoch := sum(example.repeats for example in examples)) > len(examples):
        repeats = _tally(f"x {example.repeats}" for example in examples)
        lines.append(f"Repeats: {repeats}, so {epoch} in an epoch")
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
    heavy = [f"{e.name} loses {e.framing.lost:.0%}" for e in everything if is_cropped_heavily(e)]
    for remark, files in {"Heavily cropped": heavy, **dataset.remarks}.items():
        if files:
            lines.append(f"{remark}: {len(files)} ({_some(files)})")
    lines += [f"Skipped {file}: {reason}" for file, reason in dataset.skipped]
    # A name that is not valid Unicode could not be sent to the page.
    return "\n".join(lines).encode(errors="replace").decode()


def shared_first_tag(dataset: Dataset) -> str:
    """Return the short tag that all the captions start with, unless it is a trigger already."""
    tags = [example.text.partition(",")[0].strip() for example in dataset.examples]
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
    return found
