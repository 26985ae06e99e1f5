"""Every code example in the docs runs, and every link and every test that they name is there."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import DOCS, SBA, picture

from harness.environment import ROOT, comfyui_folder
from harness.graph import Graph
from harness.server import running_server

# Those that have a test of their own.
ELSEWHERE = {
    'pip install ".[diffusers]"': "test_packaging",
    "python dev.py demo": "test_demo",
    "python dev.py bench": "test_bench",
    "python dev.py check": "test_check",
    r"..\..\..\python_embeded\python.exe dev.py check": "test_check",
    "python -m harness.simulated_card": "test_command",
    "python dev.py test": "conftest",
}
# As they are written these take up to an hour, so further options make them small. With each is
# a line that it prints only when it has measured something.
SMALL = {
    "benchmarks.datasets": (
        "--narrow --photos 2 --resolution 128 --counts 3",
        r"ComfyUI's nodes: [\d.]+ s.*3 pictures, the nodes, warm: [\d.]+ s",
    ),
    "benchmarks.endurance": ("--steps 50", r"Steps: 50.*Failed x3: [\d.]+ MB of tensors"),
    "benchmarks.features": (
        "--sizes small --rounds 1",
        r"\| small \| Exporting a LoRA \| [\d.]+ \| [\d.]+ \|",
    ),
    "benchmarks.fine_tuning": (
        "--steps 2 --untuned --only Adafactor",
        r"\| Adafactor[^|]*\| \de-\d+ \| \d\.\d+ \|",
    ),
    "benchmarks.full_size": (
        "--narrow --resolution 64 --trigger=",
        r"Steps: [1-9].*The sample is finite: True",
    ),
    "benchmarks.gradients": (
        "--narrow --resolution 64 --only ^8.bits$",
        r"8 bits: cosine 0\.99",
    ),
    "benchmarks.kills": ("--runs 1", r"1 runs: equal 1, kills [1-3]"),
    "benchmarks.page": (
        "--others 2",
        r"among 2 others.*Finding it renamed: [\d.]+ s.*vue, 100,000 steps: [\d.]+ ms",
    ),
    "demo.miniature": ("--vae-steps 2 --unet-steps 2", r"VAE: [-\d.]+ dB on held-out pictures"),
}


def examples(kind, pages=DOCS):
    pattern = re.compile(rf"^```{kind}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [block for page in pages for block in pattern.findall(page.read_text("utf-8"))]


def commands(pages=DOCS):
    lines = (
        line for block in examples("sh", pages) for line in block.replace("\\\n", "").splitlines()
    )
    return [line for line in lines if not line.startswith(tuple(ELSEWHERE))]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "demo", tmp_path / "demo", ignore=shutil.ignore_patterns("output"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_no_example_is_of_a_kind_or_on_a_page_that_is_not_run():
    kinds = {
        kind
        for page in DOCS
        for kind in re.findall(r"^```(\w+)", page.read_text("utf-8"), re.MULTILINE)
    }
    assert kinds == {"python", "sh", "toml", "yaml", "text"}
    assert examples("python") == examples("python", [ROOT / "docs/library.md"])
    assert examples("toml") == examples("toml", [ROOT / "docs/command.md"])
    others = set(commands()) - set(commands([ROOT / "docs/command.md"]))
    assert {line.split()[2] for line in others} == set(SMALL)
    assert all(any(ROOT.glob(f"tests/**/{name}.py")) for name in ELSEWHERE.values())


def test_the_librarys_examples_run(clone):
    names = {}
    for example in examples("python"):
        exec(example, names)
    assert names["adapter"].lora_B[0].any()
    assert names["image"].size == (128, 128)
    assert names["y"].shape == (2, 10, 32)
    assert names["optimizer"].state
    assert names["trainer"].state.global_step == 3 and names["trainer"].optimizer.state


def test_the_commands_examples_run(clone):
    (recipe,) = examples("toml")
    (clone / "recipe.toml").write_text(recipe)
    for line in commands([ROOT / "docs/command.md"]):
        program, *words = shlex.split(line)
        if program != "sba" and (sys.platform != "linux" or torch.cuda.device_count() == 1):
            continue  # two processes want two cards, or none
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(
            [SBA.with_name(program), *words], env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert ("2 processes share batches of 4" in done.stdout) == (program != "sba")
        assert all(Path(word).exists() for word in words if word.startswith("out/"))


@pytest.mark.parametrize("module", SMALL)
def test_a_benchmarks_example_runs_at_a_small_size(module, tmp_path):
    (line,) = (line for line in commands() if line.split()[2] == module)
    options, measured = SMALL[module]
    picture(tmp_path / "photos" / "a.png")
    line = line.replace(".cache/ComfyUI", shlex.quote(comfyui_folder().as_posix()))
    command = [sys.executable, *shlex.split(line)[1:], *options.split()]
    done = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert re.search(measured, done.stdout, re.DOTALL), done.stdout


def test_the_example_of_a_dataset_folder_elsewhere_works(tmp_path):
    (example,) = examples("yaml")
    folder = picture(tmp_path / "elsewhere" / "dog" / "a.png").parents[1]
    (paths := tmp_path / "paths.yaml").write_text(
        re.sub(r"datasets: .*", lambda _: f"datasets: '{folder}'", example), "utf-8"
    )
    with running_server(tmp_path / "comfyui", "--extra-model-paths-config", str(paths)) as server:
        dataset = (graph := Graph()).dataset("dog")
        assert server.run(graph)[dataset[0]]["text"][0].startswith("Pictures: 1\n")
