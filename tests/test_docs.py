import re
import shutil

from support import MINI

from harness import settings_tables
from harness.environment import ROOT


def test_the_librarys_examples_run(tmp_path, monkeypatch):
    shutil.copytree(MINI, tmp_path / "demo" / "mini_sdxl")
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs" / "library.md").read_text("utf-8"), {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert names["adapter"].lora_B[0].any()
    assert names["image"].size == (128, 128)
    assert names["y"].shape == (2, 10, 32)
    assert names["optimizer"].state


def test_the_help_pages_hold_the_settings_as_they_are():
    """If not: python -m harness.settings_tables"""
    for page in (path.read_text("utf-8") for path in settings_tables.PAGES):
        assert settings_tables.filled(page) == page
