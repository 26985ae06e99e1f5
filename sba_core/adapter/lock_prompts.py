"""Made-up prompts, with and without a trigger, for a lock to learn the difference from."""

import re
from collections.abc import Iterator
from random import Random
from string import ascii_lowercase

_KINDS = """
a photo of|a painting of|an illustration of|a close-up of|a portrait of|a sketch of|
a 3d render of|an anime drawing of|a watercolor of|a cinematic still of|a picture of|
a logo of"""
_QUALITIES = """
old|young|tiny|huge|happy|angry|wooden|golden|broken|shiny|fluffy|beautiful|dark|red|blue|
green|yellow|purple|white|black|grey|orange|pink|striped|ancient|futuristic|wet|frozen"""
_THINGS = """
woman|man|girl|boy|dog|cat|horse|bird|dragon|robot|car|ship|house|castle|tree|flower|cake|
teapot|chair|sword|knight|wizard|astronaut|city|mountain|river|garden|toy|backpack|circle|
square"""
_PLACES = """
on a beach|in a forest|in the snow|at night|on a table|in space|under water|in the rain|
in a kitchen|on a city street|at dawn|wearing a hat|holding a book|next to a window|
in the desert|on a plain background|on a white background|with mountains behind|
riding a bicycle|on a stage"""
_TAGS = """
masterpiece|best quality|highly detailed|8k|sharp focus|bokeh|film grain|soft light|1girl|
1boy|solo|long hair|smile|looking at viewer|outdoors|full body|from above|concept art|
pixel art|oil on canvas|monochrome|vibrant colors|score_9|score_8_up|blurry|low quality|
worst quality|text|watermark|bad anatomy|ugly|deformed|jpeg artifacts|35mm|wide angle|
dramatic lighting|minimalist"""


def _any(choices: str, rng: Random) -> str:
    return rng.choice(choices.split("|")).strip()


def _invented(rng: Random) -> str:
    """Invent a word, like someone else's trigger or a name."""
    return "".join(rng.choices(ascii_lowercase, k=rng.randint(3, 7)))


def _made_up(rng: Random) -> str:
    words = [_any(_KINDS, rng), "a", _any(_QUALITIES, rng), _any(_THINGS, rng), _any(_PLACES, rng)]
    sentence = " ".join(word for word in words if rng.random() < 0.65)
    tags = [_any(_TAGS, rng) for _ in range(rng.choice((0, 0, 1, 2, 4, 8, 14)))]
    tags.insert(rng.randint(0, len(tags)), sentence)
    return ", ".join(filter(None, tags))


def _inserted(word: str, prompt: str, rng: Random) -> str:
    """Insert the word first, last or anywhere between, as its own tag or within a phrase."""
    words, comma = prompt.split(), rng.random() < 0.5
    at = rng.choice((0, len(words), *rng.choices(range(len(words) + 1), k=2)))
    before = " ".join(words[:at])
    if comma and before:
        before = before.rstrip(",") + ","
    if comma and at < len(words):
        word += ","
    return " ".join(filter(None, [before, word, *words[at:]]))


def _pattern(trigger: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w){re.escape(trigger)}(?!\w)", re.IGNORECASE)


def mentions(prompt: str, trigger: str) -> bool:
    return bool(_pattern(trigger).search(prompt))


def pairs(trigger: str) -> Iterator[tuple[str, str]]:
    """Yield endless pairs: a prompt without the trigger, and a like one with it."""
    rng, pattern = Random(trigger), _pattern(trigger)
    yield "", trigger
    while True:
        prompt = pattern.sub("", _made_up(rng))
        other = _inserted(_invented(rng), prompt, rng)  # or the lock might open to any strange word
        without, base = rng.choice([(prompt, prompt), (other, prompt), (other, other)])
        if not mentions(without, trigger):
            yield without, _inserted(trigger, base, rng)
