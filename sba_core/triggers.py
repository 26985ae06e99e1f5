"""Finding trigger words in a prompt or a caption."""

import re
import unicodedata
from functools import lru_cache

# Scripts that put no spaces between words, in which a trigger may therefore touch any letter.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_LETTER = rf"[^\W_{_UNSPACED}]"
_WORD = re.compile(rf"{_LETTER}+|[{_UNSPACED}]")
_COMMAS = ",\uff0c\u3001"
_BETWEEN = rf"(?:_|[^\w{_COMMAS}])"  # what may stand between two words of one trigger
_NOT_WORDS = re.compile(r":\s*[-+]?[\d.]{1,20}\s*(?=\))|(?<!\S)embedding:[^\s,]+|[\u200b\ufeff]")


def _plain(text: str) -> str:
    """Return it in lower case, without weights, embeddings' names and invisible characters."""
    return _NOT_WORDS.sub("", unicodedata.normalize("NFKC", text).lower())


@lru_cache(maxsize=2**14)
def _words(trigger: str) -> tuple[str, ...]:
    """Return its words in lower case, or if it has none, as an emoji, its other characters."""
    plain = _plain(trigger)
    return tuple(_WORD.findall(plain) or "".join(plain.split()))


def split_triggers(text: str) -> list[str]:
    """Return the triggers that commas separate, each only once."""
    triggers = (" ".join(part.split()) for part in re.split(f"[{_COMMAS}]", text))
    unique: dict[tuple[str, ...], str] = {}
    for trigger in filter(_words, triggers):
        unique.setdefault(_words(trigger), trigger)
    return list(unique.values())


@lru_cache(maxsize=1024)
def _pattern(trigger: str) -> re.Pattern[str]:
    if not _WORD.match((words := _words(trigger))[0]):
        return re.compile(r"\s*".join(map(re.escape, words)))
    parts = [rf"(?<!{_LETTER}){w}(?!{_LETTER})" if re.match(_LETTER, w) else w for w in words]
    return re.compile(f"{_BETWEEN}*".join(parts), re.IGNORECASE)


def find_trigger(text: str, trigger: str) -> re.Match[str] | None:
    """Find it as whole words, in any case, with any spaces, underscores or brackets between."""
    return _pattern(trigger).search(text)


def is_trigger(tag: str, trigger: str) -> bool:
    """Whether a tag is this trigger and nothing more."""
    return _words(tag) == _words(trigger)


def names_a_trigger(prompt: str, triggers: str) -> bool:
    """Whether the prompt holds any of the triggers. Weights and embeddings' names are no words."""
    plain = _plain(prompt)
    return any(find_trigger(plain, trigger) for trigger in split_triggers(triggers))
