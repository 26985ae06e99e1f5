"""Pictures from the adapter so far, kept as files so that they outlast a stop."""

import io
import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mode

import torch
from PIL import Image

from ..adapter.stacked import UNetAdapter
from ..data.store import key_of
from ..errors import is_out_of_memory
from ..files import discard
from ..lettering import ACCENT, BACKGROUND, LINE, write
from ..progress import Listener, Painted, Progress, say
from ..settings import WatchSettings
from .backbone import Backbone, Sampling, Text
from .run_folder import RunFolder
from .samples import Encoded

_NAME = re.compile(r"preview_([0-9]+)_\w+\.png")
_ROUNDS = 4  # after the base model's, unless an interval is set
_TILE, _GAP, _MARGIN, _ROWS = 512, 6, 80, 12
_LEAST_STEPS, _TRAINED_PER_STEP = 2, 25


def as_image(pixels: torch.Tensor) -> Image.Image:
    """As ComfyUI's Save Image rounds them."""
    return Image.fromarray((pixels.nan_to_num() * 255).clamp(0, 255).byte().cpu().numpy())


def png(image: Image.Image) -> bytes:
    image.save(data := io.BytesIO(), "PNG", compress_level=1)
    return data.getvalue()


class Previews:
    """Without prompts there is one picture at the end, from a caption, for the thumbnail."""

    def __init__(
        self, backbone: Backbone, data: Encoded, watch: WatchSettings, steps: int, folder: RunFolder
    ) -> None:
        self._backbone, self._folder, self._steps = backbone, folder, steps
        self._asked = bool(watch.prompts)
        height, width = mode(item.shape for item in data.items)
        side = watch.preview_size // 8 * 8
        size = (side, side) if side else (8 * width, 8 * height)
        self._sampling = Sampling(size, watch.preview_seed, watch.preview_steps, watch.preview_cfg)
        self._texts: dict[str, Text]
        if self._asked:
            self._texts = {prompt: backbone.encode_prompt(prompt) for prompt in watch.prompts}
            self._negative = backbone.encode_prompt("")
            self._interval = watch.preview_every or math.ceil(steps / _ROUNDS)
        else:
            self._texts = {"(a caption from the dataset)": data.items[0].captions[0].read()}
            self._negative, self._interval = data.empty_text, steps
            few = min(max(steps // _TRAINED_PER_STEP, _LEAST_STEPS), watch.preview_steps)
            self._sampling = self._sampling._replace(steps=few)
        for step, path in self._files():
            if step > folder.saved_step:  # of steps that were lost
                discard(path)

    def _files(self) -> list[tuple[int, Path]]:
        named = ((_NAME.fullmatch(path.name), path) for path in self._folder.path.iterdir())
        return sorted((int(match[1]), path) for match, path in named if match)

    def next_after(self, step: int) -> int:
        return min((step // self._interval + 1) * self._interval, self._steps)

    def _name(self, step: int, prompt: str) -> str:
        return f"preview_{step:06}_{key_of(prompt, tuple(self._sampling))[:8]}.png"

    def paint(self, step: int, adapter: Callable[[], UNetAdapter], listener: Listener) -> None:
        """Whatever is due and missing, the base model's pictures first."""
        due = [0] * self._asked
        due += [step] * (step > 0 and self.next_after(step - 1) == step)
        jobs = [(at, prompt) for at in due for prompt in self._texts]
        jobs = [job for job in jobs if not (self._folder.path / self._name(*job)).exists()]
        for done, (at, prompt) in enumerate(jobs):
            listener(Progress("Previewing", done, len(jobs)))
            texts, tick = (self._texts[prompt], self._negative), partial(say, listener)
            try:
                pixels = self._backbone.paint(
                    adapter() if at else None, *texts, self._sampling, tick
                )
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                say(listener, "A preview ran out of memory and is left out. Lower preview_size.")
                return
            self._folder.write(self._name(at, prompt), png(as_image(pixels)))
        if jobs:
            self._folder.write("previews.png", png(self.sheet()))
            listener(Progress("Previewing", len(jobs), len(jobs)))
        if painted := self._painted():
            last = painted[-1]
            paths = {text: self._folder.path / self._name(last, text) for text in self._texts}
            files = {text: path for text, path in paths.items() if path.exists()}
            listener(Progress(previews=Painted(last, files)))

    def _painted(self) -> list[int]:
        """The steps with a picture of these prompts. A resumed run may once have had others."""
        files = self._files()
        steps = (s for s, path in files if path.name in (self._name(s, p) for p in self._texts))
        return list(dict.fromkeys(steps))

    def _picture(self, step: int, prompt: str) -> Image.Image | None:
        try:
            with Image.open(self._folder.path / self._name(step, prompt), formats=["PNG"]) as image:
                return image.convert("RGB")
        except OSError:  # missing, or cut off by a power cut
            return None

    def latest(self) -> Image.Image | None:
        """The first prompt's, unless it is the base model's."""
        step = max(self._painted(), default=0)
        return self._picture(step, next(iter(self._texts))) if step else None

    def sheet(self) -> Image.Image:
        """A row for each step and a column for each prompt."""
        steps = self._painted()
        if len(steps) > _ROWS:
            steps = [steps[row * (len(steps) - 1) // (_ROWS - 1)] for row in range(_ROWS)]
        (width, height), seed, count, cfg = self._sampling
        shrink = max(1, max(width, height) / _TILE)
        w, h, top = round(width / shrink), round(height / shrink), 4 * LINE + 2 * _GAP
        size = max(_MARGIN + len(self._texts) * (w + _GAP), 400), top + len(steps) * (h + _GAP)
        sheet = Image.new("RGB", size, BACKGROUND)
        how = f"{width}x{height}, seed {seed}, {count} steps, cfg {cfg:g}, euler, simple"
        write(sheet, (_GAP, _GAP // 2), how, ACCENT)
        for column, prompt in enumerate(self._texts):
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
