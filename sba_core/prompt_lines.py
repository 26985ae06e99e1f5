"""Preview prompts in the syntax of kohya's sd-scripts: one on each line, with options after it."""

import re
from typing import Any

from .errors import SBAError

_OPTIONS: dict[str, tuple[str, type]] = {
    "n": ("negative", str),
    "w": ("width", int),
    "h": ("height", int),
    "d": ("seed", int),
    "l": ("cfg", float),
    "s": ("steps", int),
    "ss": ("sampler", str),
}
_OPTION = re.compile(r"(?<!\S)--([A-Za-z]\S*)")
_SAMPLERS = {
    "euler_a": "euler_ancestral",
    "dpm_2_a": "dpm_2_ancestral",
    "dpmsolver++": "dpmpp_2m",
}


def sampler_name(name: str) -> str:
    """Return ComfyUI's name for one of kohya's samplers. Most have the same in both."""
    name = name.removeprefix("k_")
    return _SAMPLERS.get(name, name)


def prompt_lines(text: str) -> list[str]:
    """Return the lines that are neither blank nor comments."""
    lines = map(str.strip, text.splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def parse_line(line: str) -> dict[str, Any]:
    """Return the line's prompt as `text`, and its options by their full names."""
    text, *parts = _OPTION.split(line)
    values: dict[str, Any] = {"text": text.strip()}
    for option, value in zip(parts[::2], map(str.strip, parts[1::2]), strict=True):
        if option.lower() not in _OPTIONS:
            known = " ".join(f"--{each}" for each in _OPTIONS)
            raise SBAError(f"previews have no option --{option:.20}. Remove it. They take {known}.")
        name, kind = _OPTIONS[option.lower()]
        if name in values:
            raise SBAError(f"--{option} is there twice.")
        try:
            values[name] = sampler_name(value) if name == "sampler" else kind(value)
        except ValueError:
            wanted = "a whole number" if kind is int else "a number"
            raise SBAError(f"--{option} takes {wanted}, not {value!r:.50}.") from None
    return values
