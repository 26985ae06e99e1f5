"""Caption text: reading it, and placing the trigger."""

import re
import unicodedata

import charset_normalizer

from ..errors import SBAError
from ..triggers import find_trigger, is_trigger, split_triggers
from .listing import File

SUFFIXES = (".txt", ".caption", ".txt.txt")  # the last is Notepad's, with extensions hidden
MAX_BYTES = 20_000
_POOLED = 75  # tokens that the pooled vector sees. A token takes a byte at least
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\ufeff\ud800-\udfff]")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# What another code page looks like when it is read as Windows-1252.
_GARBLED = re.compile("[^\x00-\x7f\u2013-\u2026«»\xa0]{3}|[\x01-\x08ƒ]|£[¬¨©º]|¡[¢£]")
_PLACEHOLDER = re.compile(r"\[(trigger|name)\]", re.IGNORECASE)  # ai-toolkit's
_GOES_ON = re.compile(r"([,;\uff0c]| (an?|the|and|of|with|in|is))$")
_TAG = re.compile(r"(?!(a|an|the) )[^ ,\uff0c]+( [^ ,\uff0c]+){0,2}(?<![.\u3002])", re.IGNORECASE)


def decoded(file: File, limit: int) -> tuple[str, bool]:
    """Return its text, and whether that was not Unicode and so was read as Windows-1252."""
    with file.open(limit) as opened:
        data = opened.read(limit)
    # Take the first that decodes: charset_normalizer's ranking garbles UTF-8 with tags like >_<.
    readings = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1e9)
    text = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    if text is None or (text.encoding == "cp1252" and _GARBLED.search(str(text))):
        raise SBAError("in an unknown encoding; save it as UTF-8")
    return str(text), text.encoding == "cp1252"


def read_text(file: File, limit: int) -> str:
    return decoded(file, limit)[0]


def read_caption(file: File) -> tuple[str, bool]:
    """Return the caption, and whether it was read as Windows-1252."""
    text, guessed = decoded(file, MAX_BYTES)
    return alternatives(text), guessed


def tidy(text: str) -> str:
    """Put the text on one line, without the escapes that taggers put before brackets."""
    plain = _INVISIBLE.sub("", text).replace("\\(", "(").replace("\\)", ")")
    return " ".join(unicodedata.normalize("NFC", plain).split())


def alternatives(text: str) -> str:
    """Tidy a caption, leaving one alternative on each line.

    A line that ends in a comma or in mid-phrase goes on in the next, and single tags are a list.
    """
    lines: list[str] = []
    for line in filter(None, map(tidy, text.strip().replace("\r", "\n").split("\n"))):
        if lines and (_GOES_ON.search(lines[-1][-6:]) or line[0] == ","):
            lines[-1] += f" {line}"
        else:
            lines.append(line)
    if len(lines) < 2:
        return "".join(lines)
    tags = sum(bool(_TAG.fullmatch(line)) for line in lines)
    return ", ".join(lines) if tags > len(lines) / 2 else "\n".join(lines)


def has_placeholder(caption: str) -> bool:
    return bool(_PLACEHOLDER.search(caption))


def fill_placeholder(caption: str, trigger: str) -> str:
    """Write the trigger, or nothing if there is none, where `[trigger]` stands."""
    if not has_placeholder(caption):
        return caption
    lines = _PLACEHOLDER.sub(lambda _: trigger, caption).split("\n")
    return "\n".join(re.sub("( ?,)+", ",", tidy(line)).strip(" ,") for line in lines)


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
