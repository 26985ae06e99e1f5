"""Pictures from the adapter so far, kept as files so that they outlast a stop."""

import re
from functools import partial
from pathlib import Path

from PIL import Image

from ..adapter.lock import Prompt
from ..adapter.stacked import UNetAdapter
from ..data.cache import key_of
from ..drawing import ACCENT, BACKGROUND, LINE, png, write
from ..errors import is_out_of_memory
from ..files import discard
from ..model.backbone import Sampling, Text
from ..model.sampler import as_image
from ..progress import Heartbeat, PreviewsReady, Progress, log
from .job import Job
from .run_folder import RunFolder
from .samples import Encoded, commonest_size

_NAME = re.compile(r"preview_([0-9]+)_\w+\.png")
_CAPTION = "(a caption from the dataset)"
_TILE, _GAP, _MARGIN, _ROWS = 512, 6, 80, 12
_LEAST_STEPS, _TRAINED_PER_STEP = 2, 25


class Previews:
    """Samples each prompt. Without prompts it samples one caption of `data`, for a thumbnail."""

    def __init__(
        self, job: Job, folder: RunFolder, resumed_at: int, data: Encoded | None = None
    ) -> None:
        self._job, self._folder, watch = job, folder, job.watch
        side, steps = watch.preview_size // 8 * 8, watch.preview_steps
        if not watch.prompts:
            steps = min(max(job.settings.steps // _TRAINED_PER_STEP, _LEAST_STEPS), steps)
        size = (side, side) if side else commonest_size(job.dataset)
        self._sampling = Sampling(size, seed=watch.preview_seed, steps=steps, cfg=watch.preview_cfg)
        self._prompts = list(dict.fromkeys(watch.prompts)) or [_CAPTION]
        self._texts: dict[str, Text] = {}
        self._words: dict[str, Prompt] = {prompt: [prompt] for prompt in self._prompts}
        self._thumbnails: dict[int, Image.Image] = {}  # the latest, in case its file is lost
        if folder.read_only:
            return
        if watch.prompts:
            self._texts = {text: job.backbone.encode_prompt(text) for text in (*self._prompts, "")}
        elif data:
            caption = data.items[0].captions[0]
            self._texts = {_CAPTION: caption.read(), "": data.empty_text}
            self._words = {_CAPTION: caption.words}
        for step, path in self._files():
            if step > resumed_at:  # of steps that were lost
                discard(path)

    def _files(self) -> list[tuple[int, Path]]:
        named = ((_NAME.fullmatch(path.name), path) for path in self._folder.path.glob("*.png"))
        return sorted((int(match[1]), path) for match, path in named if match)

    def _path(self, step: int, prompt: str) -> Path:
        key = key_of(prompt, tuple(self._sampling))
        return self._folder.path / f"preview_{step:06}_{key[:8]}.png"

    def _sample(self, prompt: str, adapter: UNetAdapter | None) -> Image.Image | None:
        """Return the picture, or None if memory runs out."""
        job, texts = self._job, self._texts
        tick = partial(job.listener, Heartbeat())
        try:
            pixels = job.backbone.sample_image(
                adapter, texts[prompt], texts[""], self._sampling, tick, words=self._words[prompt]
            )
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            log(job.listener, "A preview ran out of memory and is left out. Lower preview_size.")
            return None
        return as_image(pixels)

    def render(self, step: int, adapter: UNetAdapter | None = None) -> None:
        """Sample this step's missing pictures, and show the latest round. Step 0 has no adapter."""
        listener, missing = self._job.listener, []
        if self._texts and (step or self._job.watch.prompts):
            missing = [text for text in self._prompts if not self._path(step, text).exists()]
        for done, prompt in enumerate(missing):
            listener(Progress("Previewing", done, len(missing)))
            if not (picture := self._sample(prompt, adapter)):
                break
            self._folder.write_picture(self._path(step, prompt).name, png(picture))
            if prompt == self._prompts[0]:
                self._thumbnails = {step: picture}
        if missing:
            self._folder.write_picture("previews.png", png(self.sheet()))
            listener(Progress("Previewing", len(missing), len(missing)))
        if steps := self._steps():
            paths = {text: self._path(steps[-1], text) for text in self._prompts}
            files = {text: path for text, path in paths.items() if path.exists()}
            listener(PreviewsReady(steps[-1], files))

    def _steps(self) -> list[int]:
        """Return the steps with a picture of these prompts. A resumed run may have had others."""
        files = self._files()
        steps = (s for s, path in files if path in (self._path(s, p) for p in self._prompts))
        return list(dict.fromkeys(steps))

    def _picture(self, step: int, prompt: str) -> Image.Image | None:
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
        (width, height), seed, count, cfg = self._sampling
        shrink = max(1, max(width, height) / _TILE)
        w, h, top = round(width / shrink), round(height / shrink), 4 * LINE + 2 * _GAP
        size = max(_MARGIN + len(self._prompts) * (w + _GAP), 400), top + len(steps) * (h + _GAP)
        sheet = Image.new("RGB", size, BACKGROUND)
        how = f"{width}x{height}, seed {seed}, {count} steps, cfg {cfg:g}, euler, simple"
        write(sheet, (_GAP, _GAP // 2), how, ACCENT)
        for column, prompt in enumerate(self._prompts):
            left = _MARGIN + column * (w + _GAP)
            write(sheet, (left, LINE + _GAP), prompt, width=w, lines=3)
            for row, step in enumerate(steps):
                if picture := self._picture(step, prompt):
                    tile = picture.resize((w, h), Image.Resampling.LANCZOS)
                    sheet.paste(tile, (left, top + row * (h + _GAP)))
        for row, step in enumerate(steps):
            label = f"Step {step}" if step else "Base model"
            write(sheet, (_GAP, top + row * (h + _GAP)), label, width=_MARGIN - _GAP, lines=2)
        return sheet
