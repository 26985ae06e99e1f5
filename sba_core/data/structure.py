"""What the names of folders mean: what their pictures are for, and how often they repeat."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum
from itertools import pairwise
from typing import NamedTuple

from . import captions
from .listing import File, folder_of

MAX_REPEATS = 1000  # a larger number is a year or a date
_NUMBERED = re.compile(r"(0*[0-9]{1,4})_(.*)", re.DOTALL)
_DATE = re.compile(r"[0-9]{1,2}[-_. ][0-9]{2,4}(?![0-9a-z]).*|[a-z]{3,9}[-_. ](19|20)[0-9]{2}")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CAMERA = re.compile(r"[1-9][0-9]{2}_[A-Z0-9_]{4}")  # the DCF standard's folders, as 100_FUJI
_MAKERS = ("FUJI", "PANA")
_PICTURES = r"(imgs?|images?|data|dir)"
_REGULARISATION = re.compile(
    rf"(regs?|regulari[sz]ation)([-_ ]?{_PICTURES})?|class[-_ ]?{_PICTURES}"
)
_MASKS = re.compile(rf"({_PICTURES}[-_ ]?)?masks?([-_ ]?{_PICTURES})?")
_TRAIN = {"train", "training"}
_VALIDATION = {"validation", "valid", "val", "dev"}
_TEST = {"test", "testing", "eval", "evaluation"}
_OUTPUTS = {"model", "models", "output", "outputs", "workspace"}


class Role(Enum):
    """What a picture is for. A role that is left out has the reason as its value."""

    TRAIN = "train"
    REGULARISATION = "regularisation"
    VALIDATION = "validation"
    MASK = "mask"
    SAMPLE = "another trainer's sample pictures"
    TEST = "the test split, which is neither trained nor validated on"


class Place(NamedTuple):
    repeats: int
    subject: str  # the name in a 10_name folder
    folder: str  # else the nearest folder's


def _names_a_role(name: str) -> bool:
    """Whether the name says what a folder is for, and not what it shows."""
    name = name.lower()
    return name in {"img", *_TRAIN, *_VALIDATION, *_TEST} or bool(_REGULARISATION.fullmatch(name))


def _is_date(rest: str) -> bool:
    """Whether this, after a number and an underscore, makes a date of it."""
    rest = rest.lower()
    spelled_right = rest[:1].isdigit() or rest.startswith(_MONTHS)
    return rest.isdecimal() or (spelled_right and bool(_DATE.fullmatch(rest)))


def _repeats_among(siblings: set[str], parent: str) -> dict[str, int]:
    """Return the repeats of those folders whose number is no date, camera's count or ordinal."""
    numbered = {name: match for name in siblings if (match := _NUMBERED.fullmatch(name))}
    among_others = any(name not in numbered and not _names_a_role(name) for name in siblings)
    numbers = sorted(int(match[1]) for match in numbered.values())
    padded = {name for name, match in numbered.items() if len(match[1]) > 1 and name[0] == "0"}
    if padded and len(numbers) > 1 and all(b == a + 1 for a, b in pairwise(numbers)):
        return {}

    def is_repeats(name: str, number: int, rest: str) -> bool:
        if number > MAX_REPEATS or _is_date(rest):
            return False
        if _CAMERA.fullmatch(name):
            return not (among_others or rest in _MAKERS or parent.upper() == "DCIM")
        return not (name in padded and (among_others or number == 0))

    return {
        name: int(match[1])
        for name, match in numbered.items()
        if is_repeats(name, int(match[1]), match[2])
    }


def _stem(file: File) -> str:
    return posixpath.splitext(file.name)[0].casefold()


class Structure:
    """The folders that hold some pictures. `top` is the name of the one above them all."""

    def __init__(self, pictures: Sequence[File], captioned: set[str], top: str) -> None:
        """`captioned` names the folders that hold caption files, which masks have none of."""
        self._top, self._captioned = top, captioned
        self._children: dict[str, set[str]] = defaultdict(set)
        folders = {folder_of(picture.name) for picture in pictures}
        for folder in folders:
            while folder:
                folder, name = posixpath.split(folder)
                self._children[folder].add(name)
        self._repeats = {
            posixpath.join(parent, name): repeats
            for parent, names in self._children.items()
            for name, repeats in _repeats_among(names, posixpath.basename(parent) or top).items()
        }
        self._top_repeats = _repeats_among({top}, "").get(top)
        self._roles = {folder: self._role(folder) for folder in folders}
        self.masks = self._pair_masks(pictures)
        if all(role is not Role.TRAIN for role, _ in self._roles.values()):  # nothing to be beside
            self._roles = dict.fromkeys(folders, (Role.TRAIN, ""))

    def role_of(self, picture: File) -> tuple[Role, str]:
        """Return what the picture is for, and the folder whose name says so."""
        return self._roles[folder_of(picture.name)]

    def place_of(self, folder: str, with_top: bool) -> Place:
        """Read the names above a picture. The nearest number counts."""
        names = [self._top] * with_top + folder.split("/")
        while folder and folder not in self._repeats:
            folder = folder_of(folder)
        repeats = self._repeats.get(folder, self._top_repeats if with_top else None)
        if repeats is not None:
            subject = (posixpath.basename(folder) or self._top).partition("_")[2]
            return Place(repeats, captions.tidy(subject), "")
        named = next((name for name in reversed(names) if name and not _names_a_role(name)), "")
        return Place(1, "", captions.tidy(named))

    def _role(self, folder: str) -> tuple[Role, str]:
        """The outermost name that says anything decides. Below 10_name, only masks are known."""
        parent, in_subject = "", self._top_repeats is not None
        for name in filter(None, folder.split("/")):
            path, name = posixpath.join(parent, name), name.lower()
            if _MASKS.fullmatch(name) and folder not in self._captioned:
                return Role.MASK, path
            if not in_subject and (role := self._role_by_name(name, parent)):
                return role, path
            parent, in_subject = path, in_subject or path in self._repeats
        return Role.TRAIN, ""

    def _role_by_name(self, name: str, parent: str) -> Role | None:
        if _REGULARISATION.fullmatch(name):
            return Role.REGULARISATION
        if name in ("sample", "samples") and _OUTPUTS & set(parent.lower().split("/")):
            return Role.SAMPLE
        if name in _VALIDATION | _TEST and _TRAIN & set(map(str.lower, self._children[parent])):
            return Role.VALIDATION if name in _VALIDATION else Role.TEST
        return None

    def _pair_masks(self, pictures: Sequence[File]) -> dict[str, File]:
        """Return, by picture, the file in a mask folder whose path ends most like its own.

        A folder in which no file is any picture's mask holds pictures of masks.
        """
        by_ending: dict[tuple[str, str], File] = {}
        for file in pictures:
            role, folder = self.role_of(file)
            if role is Role.MASK:
                beside = folder_of(folder).casefold()
                by_ending[beside, _stem(file).removeprefix(f"{folder.casefold()}/")] = file
        masks: dict[str, File] = {}
        for file in pictures if by_ending else ():
            parts = _stem(file).split("/")
            endings = (
                ("/".join(parts[:above]), "/".join(parts[below:]))
                for above in reversed(range(len(parts)))
                for below in range(above, len(parts))
            )
            mask = next(filter(None, map(by_ending.get, endings)), None)
            if mask and self.role_of(file)[0] is not Role.MASK:
                masks[file.name] = mask
        used = {self.role_of(mask) for mask in masks.values()}
        for folder, found in self._roles.items():
            if found[0] is Role.MASK and found not in used:
                self._roles[folder] = Role.TRAIN, ""
        return masks
