"""Negative prompts, and kohya's options and comments, in previews."""

import numpy as np
import pytest
from PIL import Image
from support import CPU

from sba_core import SBAError
from sba_core.data.cache import key_of
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.model.backbone import Sampling
from sba_core.settings import PreviewPrompt, WatchSettings


def test_options_replace_the_settings_and_other_dashes_and_hashes_stay_text():
    line = "a cat --N low-res, (blur:1.2)\t--w 832 --h 1216 --d 1 --l 7.5 --s 28 --ss k_euler_a"
    lines = f"  # comment --cn x\r\n{line}\na #1 well--w -- yes\nb --n\n" + "#\n" * 20
    full, plain, emptied = WatchSettings(lines, preview_negative="ugly", preview_seed=5).prompts
    assert full == PreviewPrompt(
        line, "a cat", "low-res, (blur:1.2)", 832, 1216, 1, 7.5, 28, "euler_ancestral"
    )
    assert (plain.text, plain.negative, plain.seed) == ("a #1 well--w -- yes", "ugly", 5)
    assert (emptied.text, emptied.negative) == ("b", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--cn pose.png", "no option --cn"),
        ("--w512", "no option --w512"),
        ("--w wide", "--w takes a whole number"),
        ("--s", "--s takes a whole number"),
        ("--d 1 --d 2", "--d is there twice"),
        ("--w 100000", "width must be between 0 and 4096"),
        ("--h 8", "64 at least"),
        ("--s 201", "steps must be between 1 and 200"),
        ("--d -1", "seed must be between"),
        ("--l nan", "cfg must be between"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(SBAError, match=f"In the preview prompt 'a {options}', .*{message}"):
        WatchSettings(f"a {options}")


def test_the_command_follows_options_and_a_plain_prompt_keeps_its_file(run, out, pipeline):
    lines = "a circle\na circle --n red --w 128 --d 3 --l 2 --s 2"
    run(steps=1, preview_prompts=lines, preview_steps=1, preview_size=64)
    files = {path.stem[-8:]: path for path in out.glob("*/preview_000000_*")}
    del files[key_of("a circle", ((64, 64), 0, 1, 7.0))[:8]]
    backbone = DiffusersBackbone(pipeline, CPU)
    texts = map(backbone.encode_prompt, ("a circle", "red"))
    pixels = backbone.sample_image(None, *texts, Sampling((128, 64), 3, 2, 2.0), lambda: None)
    assert np.array_equal((pixels * 255).byte(), Image.open(*files.values()))


def test_the_thumbnail_takes_the_negative_prompt(run, out):
    for name, negative in (("a", ""), ("b", "red")):
        run(steps=1, into=out / name, preview_negative=negative)
    plain, steered = (Image.open(path).tobytes() for path in sorted(out.glob("*/*/preview_*")))
    assert plain != steered


@pytest.mark.parametrize("name", ["sampler", "scheduler"])
def test_the_command_refuses_what_only_comfyui_has(run, name):
    with pytest.raises(SBAError, match=f"no {name} 'other' here. Choose from: (euler|simple)\\.$"):
        run(**{f"preview_{name}": "other"})
