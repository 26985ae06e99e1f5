"""Write the settings' tables into the nodes' help pages.

python -m harness.settings_tables
"""

import re

from sba_core import settings

from .environment import ROOT

PAGES = sorted((ROOT / "web" / "docs").glob("*.md"))
# Invisible once rendered. Between the two marks is a table of the named groups.
_MARKED = re.compile(r"(<!-- ([\w ]+Settings) -->\n).*?(<!-- end -->)", re.DOTALL)


def _row(setting: settings.Setting) -> str:
    values = ", ".join(setting.choices)
    if setting.between:
        values = "{:,} to {:,}".format(*setting.between) if setting.between[1] < 1e9 else "any"
    name = f"`{setting.name}`" + " \\*" * setting.advanced
    return f"| {name} | {setting.shown_default} | {values} | {setting.help} |"


def filled(page: str) -> str:
    def table(match: re.Match[str]) -> str:
        groups = [getattr(settings, name).describe() for name in match[2].split()]
        rows = sorted((s for group in groups for s in group), key=lambda s: s.advanced)
        lines = ["| Setting | Default | Values | Meaning |", "|---|---|---|---|", *map(_row, rows)]
        if any(setting.advanced for setting in rows):
            lines += ["", "\\* Right-click the node and choose **Show Advanced**."]
        return "\n".join([match[1], *lines, "", match[3]])

    return _MARKED.sub(table, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text("utf-8")), "utf-8", newline="\n")
