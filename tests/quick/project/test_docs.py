"""Every link in the docs leads somewhere, and every test and setting that they name is there."""

import re

from support import DOCS

from harness import settings_tables
from harness.environment import ROOT


def test_every_link_leads_somewhere():
    for page in DOCS:
        for path, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in anchors, (page, anchor)


def test_each_row_of_the_compatibility_table_names_a_test():
    source = "".join(
        path.read_text("utf-8") for path in ROOT.glob("tests/*/*/test_compatibility.py")
    )
    table = (ROOT / "docs/compatibility.md").read_text("utf-8")
    named = re.findall(r"`(test_\w+)(?:\[(\w+)\])?`", table)
    assert len(named) > 25
    for test, case in named:
        assert f"def {test}(" in source and (not case or f'"{case}"' in source)


def test_the_help_pages_hold_the_settings_as_they_are():
    """If not: python -m harness.settings_tables"""
    for page in (path.read_text("utf-8") for path in settings_tables.PAGES):
        assert settings_tables.filled(page) == page
