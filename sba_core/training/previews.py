"""Pictures from the adapter so far, kept as files so that they outlast a stop."""

import math
import re
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ..adapter.lock import Prompt
from ..adapter.stacked import UNetAdapter
from ..data.cache import key_of
from ..drawing import ACCENT, BACKGROUND, LINE, png, write
from ..errors import SBAError, is_out_of_memory
from ..files import discard
from ..model.backbone import Backbone, Sampling, Text
from ..model.sampler import as_image
from ..progress import Heartbeat, PreviewsReady, Progress, log
from ..settings import PreviewPrompt, WatchSettings
from .job import Job
from .run_folder import RunFolder
from .samples import Encoded, commonest_size

_NAME = re.compile(r"preview_([0-9]+)_\w+\.png")
_CAPTION = "(a caption from the dataset)"
_TILE, _GAP, _MARGIN, _ROWS = 512, 6, 80, 12
_LEAST_STEPS, _TRAINED_PER_STEP = 2, 25


def check_samplers(watch: WatchSettings, backbone: Backbone) -> None:
    """Refuse a sampler or a scheduler that the host lacks."""
    wanted = [
        ("sampler", p.sampler, backbone.samplers) for p in (watch.plain_prompt, *watch.prompts)
    ]
    for kind, name, known in (*wanted, ("scheduler", watch.preview_scheduler, backbone.schedulers)):
        if name not in known:
            raise SBAError(
                f"Previews have no {kind} {name!r:.50} here. Choose from: {', '.join(known)}."
            )


class _Request(NamedTuple):
    """All that decides a preview, but for the adapter."""

    text: str
    negative: str
    how: Sampling

    @property
    def key(self) -> str:
        """Name its files. Saved runs have files of this name, so defaults must add nothing."""
        plain = Sampling(*self.how[:4])
        if self.how == plain and not self.negative:
            return key_of(self.text, plain[:4])[:8]
        return key_of(self.text, tuple(self.how), self.negative)[:8]

    @property
    def tile(self) -> tuple[int, int]:
        """Its size on the sheet."""
        width, height = self.how.size
        shrink = max(1, max(width, height) / _TILE)
        return round(width / shrink), round(height / shrink)

    def describe(self) -> str:
        (width, height), seed, steps, cfg, sampler, scheduler = self.how
        said = f"{width}x{height}, seed {seed}, {steps} steps, cfg {cfg:g}, {sampler}, {scheduler}"
        return f"{said}, negative: {self.negative}" if self.negative else said


def _request(prompt: PreviewPrompt, usual_size: tuple[int, int], scheduler: str) -> _Request:
    size = prompt.width // 8 * 8 or usual_size[0], prompt.height // 8 * 8 or usual_size[1]
    how = Sampling(size, prompt.seed, prompt.steps, prompt.cfg, prompt.sampler, scheduler)
    return _Request(prompt.text, prompt.negative, how)


class Previews:
    """Samples each prompt. Without prompts it samples one caption of `data`, for a thumbnail."""

    def __init__(
        self, job: Job, folder: RunFolder, resumed_at: int, data: Encoded | None = None
    ) -> None:
        self._job, self._folder, watch = job, folder, job.watch
        plain, prompts, size = watch.plain_prompt, watch.prompts, commonest_size(job.dataset)
        if not prompts:
            steps = min(max(job.settings.steps // _TRAINED_PER_STEP, _LEAST_STEPS), plain.steps)
            plain = replace(plain, line=_CAPTION, text=_CAPTION, steps=steps)
        self._plain = _request(plain, size, watch.preview_scheduler)
        self._lines = {
            _request(p, size, watch.preview_scheduler): p.line for p in prompts or [plain]
        }
        self._prompts = list(self._lines)
        self._texts: dict[str, Text] = {}
        self._words: dict[str, Prompt] = {prompt.text: [prompt.text] for prompt in prompts}
        self._thumbnails: dict[int, Image.Image] = {}  # the latest, in case its file is lost
        if folder.read_only:
            return
        if prompts:
            texts = dict.fromkeys(text for p in prompts for text in (p.text, p.negative))
            self._texts = {text: job.backbone.encode_prompt(text) for text in texts}
        elif data:
            caption, text = data.items[0].captions[0], plain.negative
            negative = job.backbone.encode_prompt(text) if text else data.empty_text
            self._texts = {_CAPTION: caption.read(), text: negative}
            self._words = {_CAPTION: caption.words}
        for step, path in self._files():
            if step > resumed_at:  # of steps that were lost
                discard(path)

    def _files(self) -> list[tuple[int, Path]]:
        named = ((_NAME.fullmatch(path.name), path) for path in self._folder.path.glob("*.png"))
        return sorted((int(match[1]), path) for match, path in named if match)

    def _path(self, step: int, prompt: _Request) -> Path:
        return self._folder.path / f"preview_{step:06}_{prompt.key}.png"

    def _sample(self, prompt: _Request, adapter: UNetAdapter | None) -> Image.Image | None:
        """Return the picture, or None if memory runs out."""
        job, positive, negative = self._job, self._texts[prompt.text], self._texts[prompt.negative]
        tick = partial(job.listener, Heartbeat())
        try:
            pixels = job.backbone.sample_image(
                adapter, positive, negative, prompt.how, tick, words=self._words[prompt.text]
            )
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            remedy = "Lower preview_size, or its --w and --h."
            log(job.listener, f"A preview ran out of memory and is left out. {remedy}")
            return None
        return as_image(pixels)

    def render(self, step: int, adapter: UNetAdapter | None = None) -> None:
        """Sample this step's missing pictures, and show the latest round. Step 0 has no adapter."""
        listener, missing = self._job.listener, []
        if self._texts and (step or self._job.watch.prompts):
            missing = [each for each in self._prompts if not self._path(step, each).exists()]
        too_large = math.inf  # pixels
        for done, prompt in enumerate(missing):
            listener(Progress("Previewing", done, len(missing)))
            if (area := math.prod(prompt.how.size)) >= too_large:
                continue
            if not (picture := self._sample(prompt, adapter)):
                too_large = area
                continue
            self._folder.write_picture(self._path(step, prompt).name, png(picture))
            if prompt == self._prompts[0]:
                self._thumbnails = {step: picture}
        if missing:
            self._folder.write_picture("previews.png", png(self.sheet()))
            listener(Progress("Previewing", len(missing), len(missing)))
        if steps := self._steps():
            paths = {line: self._path(steps[-1], each) for each, line in self._lines.items()}
            files = {line: path for line, path in paths.items() if path.exists()}
            listener(PreviewsReady(steps[-1], files))

    def _steps(self) -> list[int]:
        """Return the steps with a picture of these prompts. A resumed run may have had others."""
        files = self._files()
        steps = (s for s, path in files if path in (self._path(s, p) for p in self._prompts))
        return list(dict.fromkeys(steps))

    def _picture(self, step: int, prompt: _Request) -> Image.Image | None:
        try:
            with Image.open(self._path(step, prompt), formats=["PNG"]) as image:
                return image.convert("RGB")
        except OSError:  # missing, or cut off by a power cut
            return None

    def thumbnail(self, step: int, adapter: UNetAdapter | None = None) -> Image.Image | None:
        """Return this step's first picture. If it has none, sample one from `adapter`, if given."""
        picture = self._thumbnails.get(step) or self._picture(step, self._prompts[0])
        if not picture and adapter and self._texts:
            return self._sample(self._prompts[0], adapter)
        return picture

    def sheet(self) -> Image.Image:
        """Draw a row for each step and a column for each prompt."""
        steps = self._steps()
        if len(steps) > _ROWS:
            steps = [steps[row * (len(steps) - 1) // (_ROWS - 1)] for row in range(_ROWS)]
        h, top = max(prompt.tile[1] for prompt in self._prompts), 4 * LINE + 2 * _GAP
        *lefts, right = accumulate((p.tile[0] + _GAP for p in self._prompts), initial=_MARGIN)
        sheet = Image.new("RGB", (max(right, 400), top + len(steps) * (h + _GAP)), BACKGROUND)
        write(sheet, (_GAP, _GAP // 2), self._plain.describe(), ACCENT)
        for left, (prompt, line) in zip(lefts, self._lines.items(), strict=True):
            write(sheet, (left, LINE + _GAP), line, width=prompt.tile[0], lines=3)
            for row, step in enumerate(steps):
                if picture := self._picture(step, prompt):
                    tile = picture.resize(prompt.tile, Image.Resampling.LANCZOS)
                    sheet.paste(tile, (left, top + row * (h + _GAP)))
        for row, step in enumerate(steps):
            label = f"Step {step}" if step else "Base model"
            write(sheet, (_GAP, top + row * (h + _GAP)), label, width=_MARGIN - _GAP, lines=2)
        return sheet
