"""The wordings of one caption: its alternatives, kohya's markup, and shuffled or dropped tags.

A caption holds one alternative on each line. `{a|b}` is one of its choices, tags before the first
`|||` and after the second stay in place, and `;;;` joins tags that move together.
"""

import re
from collections.abc import Callable
from operator import itemgetter
from random import Random

from ..settings import DatasetSettings
from .captions import with_trigger

_FIXED, _JOINED = "|||", ";;;"
_CHOICE = re.compile(r"\{([^{}|]*\|[^{}]*)\}")  # braces with no bar in them are text


def has_markup(caption: str) -> bool:
    return any(sign in caption for sign in ("\n", _FIXED, _JOINED)) or bool(_CHOICE.search(caption))


def _chosen(line: str, choose: Callable[[list[str]], str]) -> str:
    return " ".join(_CHOICE.sub(lambda match: choose(match[1].split("|")), line).split())


def _tags(text: str) -> list[str]:
    return [tag.strip() for tag in text.split(",") if tag.strip()]


def _split(line: str, keep: int) -> tuple[list[str], list[str], list[str]]:
    """Return the tags that stay first, those that may vary, and those that stay last."""
    if _FIXED not in line:
        tags = _tags(line)
        return tags[:keep], tags[keep:], []
    first, free, last = (*line.split(_FIXED, 2), "")[:3]
    return _tags(first), _tags(free), _tags(last)


def _joined(tags: list[str]) -> str:
    return ", ".join(_tags(",".join(tags).replace(_FIXED, ",").replace(_JOINED, ",")))


def first_wording(caption: str) -> str:
    """Return the first alternative with its first choices, and with no tag moved or left out."""
    if not has_markup(caption):
        return caption
    line = _chosen(caption.partition("\n")[0], itemgetter(0))
    return _joined([line]) if line != caption or has_markup(line) else line


def wordings(caption: str, settings: DatasetSettings, count: int) -> list[str]:
    """Return up to `count` wordings. They follow from the caption alone, so they stay cached."""
    lines, rng = caption.split("\n"), Random(caption)
    varies_tags = settings.shuffle_tags or settings.tag_dropout
    if not (varies_tags or _CHOICE.search(caption)):
        return [with_trigger(first_wording(line), settings.trigger) for line in lines[:count]]
    most = len(lines) * max(1, settings.caption_variants // len(lines))  # each line as often
    found = []
    for index in range(min(count, most)):
        line = _chosen(lines[index % len(lines)], rng.choice if index else itemgetter(0))
        first, free, last = _split(line, settings.keep_tags)
        free = [tag for tag in free if rng.random() >= settings.tag_dropout]
        if settings.shuffle_tags:
            rng.shuffle(free)
        found.append(with_trigger(_joined(first + free + last), settings.trigger))
    return found
