"""Caption text: reading it, placing the trigger, and varying its tags."""

import re
import unicodedata
from random import Random

import charset_normalizer

from ..errors import SBAError
from ..settings import DatasetSettings
from ..triggers import find_trigger, is_trigger, split_triggers
from .listing import File

SUFFIXES = (".txt", ".caption", ".txt.txt")  # the last is Notepad's, with extensions hidden
MAX_BYTES = 20_000
_POOLED = 75  # tokens that the pooled vector sees. A token takes a byte at least
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1b\x7f\u200b\ufeff\ud800-\udfff]")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# What another code page looks like when it is read as Windows-1252.
_GARBLED = re.compile("[^\x00-\x7f\u2013-\u2026«»\xa0]{3}|[\x01-\x08ƒ]")


def read_text(file: File, limit: int) -> str:
    with file.open(limit) as opened:
        data = opened.read(limit)
    # Take the first that decodes: charset_normalizer's ranking garbles UTF-8 with tags like >_<.
    readings = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1e9)
    text = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    if text is None or (text.encoding == "cp1252" and _GARBLED.search(str(text))):
        raise SBAError("in an unknown encoding; save it as UTF-8")
    return str(text)


def tidy(text: str) -> str:
    """Put the text on one line, without the escapes that taggers put before brackets."""
    plain = re.sub(r"\\([()])", r"\1", _INVISIBLE.sub("", text))
    return " ".join(unicodedata.normalize("NFC", plain).split())


def with_trigger(caption: str, triggers: str) -> str:
    """Put a trigger early enough in the caption for the pooled vector, and so the gates.

    That is the first one that the caption names, or else all of them.
    """
    if not (each := split_triggers(triggers)):
        return caption
    named = [(match, trigger) for trigger in each if (match := find_trigger(caption, trigger))]
    found, trigger = min(named, key=lambda pair: pair[0].start(), default=(None, triggers))
    if found:
        before, after = caption[: found.start()], caption[found.end() :]
        is_early = "," not in before and len(f"{before}{trigger}".encode()) < _POOLED
        in_compound = before.endswith(("-", "_")) or after.startswith(("-", "_"))  # as "cat-like"
        if (is_early or not before) and not in_compound:
            return caption
    first, *later = caption.split(",")
    kept = [tag for tag in later if not is_trigger(tag.strip(), trigger)]
    rest = ",".join([first, *kept])
    return f"{trigger}, {rest}" if rest else trigger


def variants(caption: str, trigger: str, settings: DatasetSettings, count: int) -> list[str]:
    """Return up to `count` variants. They follow from the caption alone, so they stay cached."""
    if not (settings.shuffle_tags or settings.tag_dropout):
        return [with_trigger(caption, trigger)]
    tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
    kept, free = tags[: settings.keep_tags], tags[settings.keep_tags :]
    rng, caption_variants = Random(caption), []
    for _ in range(min(count, settings.caption_variants)):
        chosen = [tag for tag in free if rng.random() >= settings.tag_dropout]
        if settings.shuffle_tags:
            rng.shuffle(chosen)
        caption_variants.append(with_trigger(", ".join(kept + chosen), trigger))
    return caption_variants
