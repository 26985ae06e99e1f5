"""A pytest plugin that runs the tests marked `card` in a process with a CUDA device.

The simulated card must be plugged in before torch is imported, and ComfyUI chooses its device only
once. So each file's tests run in a second pytest, and each reports here what it did there.
"""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from harness import simulated_card
from harness.environment import ROOT
from harness.inprocess import import_comfyui

_REPORTS = os.environ.get("SBA_CARD_REPORTS")  # set in the second pytest


def card_to_simulate(**model):
    """None where there is a real card. Skips the test where there can be neither."""
    if torch.cuda.is_available() and not simulated_card.installed:
        if model:
            pytest.skip("this is about another card than the one in this machine")
        return None
    if reason := simulated_card.why_unavailable():
        pytest.skip(f"there is no NVIDIA card, and {reason}")
    return simulated_card.Model(**model)


@cache
def _reports(tests, options):
    """Each test's outcome and its explanation, by its id."""
    simulated = card_to_simulate()
    launcher = [*simulated.launcher(), *options] if simulated else [sys.executable]
    with TemporaryDirectory() as folder:
        (reports := Path(folder, "reports")).touch()
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
        env["SBA_CARD_REPORTS"] = str(reports)
        command = [*launcher, "-m", "pytest", "-p", "no:cacheprovider", *tests]
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        found = {test: rest for test, *rest in map(json.loads, reports.read_text().splitlines())}
    if done.returncode and all(outcome != "failed" for outcome, _ in found.values()):
        found = {}  # it crashed, or a kernel escaped the simulation
    missing = "failed", (done.stdout + done.stderr)[-4000:]
    return {test: found.get(test, missing) for test in tests}


def pytest_configure():
    if _REPORTS:
        import_comfyui(cpu=False)


def pytest_runtest_logreport(report):
    if _REPORTS and (report.when == "call" or not report.passed):
        with Path(_REPORTS).open("a") as reports:
            print(json.dumps([report.nodeid, report.outcome, report.longreprtext]), file=reports)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """The mark's arguments are options for the simulated card, and hold for the whole file."""
    if _REPORTS or not (mark := pyfuncitem.get_closest_marker("card")):
        return None
    tests = (item.nodeid for item in pyfuncitem.session.items if item.path == pyfuncitem.path)
    outcome, explanation = _reports(tuple(tests), mark.args)[pyfuncitem.nodeid]
    if outcome == "skipped":
        pytest.skip(explanation)
    if outcome == "failed":
        pytest.fail(explanation, pytrace=False)
    return True
