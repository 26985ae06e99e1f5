"""What `dev.py` tells people: its advice, and the report of `check`."""

import os
import subprocess
import sys

import pytest

from card_check.report import Row, as_markdown, attempt
from harness import wine
from harness.environment import ROOT, comfyui_folder


@pytest.mark.parametrize(
    "path",
    [r"C:\Users\Someone Else\m.safetensors", "/home/Someone/m", r"\\nas\Someone\m", "~/Someone/m"],
)
def test_a_report_holds_no_path_and_stays_a_table(path):
    def fail():
        raise FileNotFoundError(2, "a | b\nmine.safetensors", path)

    row = attempt("Loading", fail)
    report = as_markdown([row, Row("Next", "passed", "")], private=["mine.safetensors"])
    assert row.result == "FAILED" and "FileNotFoundError at test_dev.py:" in report
    assert "Someone" not in report and "mine" not in report
    assert [line.count("|") for line in report.splitlines()] == [4] * 4


def test_check_in_the_wrong_python_installs_nothing_and_names_the_right_one():
    env = os.environ | {"COMFYUI_PATH": str(comfyui_folder())}
    command = [sys.executable, "-S", ROOT / "dev.py", "check"]  # -S: it finds no package
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "python_embeded" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="Wine is run on Linux")
def test_without_wine_it_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match=r"(?s)apt-get install .*wine64.*mingw.*micromamba"):
        wine.set_up()
