"""The checks' results, as a table that can be posted in public."""

import traceback
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Literal, NamedTuple

from benchmarks.report import table
from sba_core.privacy import without_paths

_LONGEST = 400  # characters of a row's details


class Row(NamedTuple):
    check: str
    result: Literal["passed", "FAILED", "skipped", ""]  # empty for a plain fact
    details: str


class CheckFailedError(Exception):
    """It ran, and its result is wrong."""


class SkippedError(Exception):
    """It cannot run on this machine, and users can do without it."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckFailedError(otherwise)


def attempt(check: str, job: Callable[[], str]) -> Row:
    """Run `job`, which returns the details. Any error fails this check alone."""
    try:
        return Row(check, "passed", job())
    except SkippedError as reason:
        return Row(check, "skipped", str(reason))
    except CheckFailedError as fault:
        return Row(check, "FAILED", str(fault))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{PurePath(frame.filename).name}:{frame.lineno}"
        return Row(check, "FAILED", f"{type(error).__name__} at {place}: {error}")


def as_markdown(rows: Iterable[Row], private: Iterable[str] = ()) -> str:
    """With no path, and none of the `private` names."""

    def public(text: str) -> str:
        text = without_paths(text)
        for name in private:
            text = text.replace(name, "(name removed)")
        return " ".join(text.replace("|", "/").split())[:_LONGEST]

    cells = [[row.check, row.result, public(row.details)] for row in rows]
    return table(["Check", "Result", "Details"], cells)
