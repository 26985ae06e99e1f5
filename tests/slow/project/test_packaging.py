"""The wheel and the git URL, each installed outside the checkout, and the registry's metadata."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import import_module
from pathlib import Path
from zipfile import ZipFile

import pytest
from support import MINI, SBA, link, train_arguments

from harness.environment import ROOT
from harness.inprocess import import_comfyui

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it is, committed, so that nothing is built inside the checkout."""
    folder = tmp_path_factory.mktemp("source") / "ComfyUI-SBA"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "output")
    shutil.copytree(ROOT, folder, ignore=ignored)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "All"]):
        subprocess.run(["git", *words], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    subprocess.run([*PIP, "wheel", "--no-deps", "-w", repository.parent, repository], check=True)
    return next(repository.parent.glob("*.whl"))


def test_the_wheel_holds_all_of_sba_core_and_nothing_else(wheel, repository):
    with ZipFile(wheel) as archive:
        names = set(archive.namelist())
    about = {name for name in names if ".dist-info/" in name}
    files = (path for path in (repository / "sba_core").rglob("*") if path.is_file())
    assert names - about == {path.relative_to(repository).as_posix() for path in files}
    assert "sba_core/py.typed" in names
    assert {"LICENSE", "NOTICE"} <= {Path(name).name for name in about}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere_it_names_a_missing_extra_and_then_trains_and_samples(
    source, wheel, repository, tmp_path
):
    """The new environment borrows torch and the other gigabytes from this one, by links."""
    venv.create(home := tmp_path / "env", symlinks=os.name != "nt")
    scripts, packages = home / SBA.parent.name, next(home.rglob("site-packages"))
    target = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    subprocess.run([*PIP, "--python", home, "install", "--no-deps", target], check=True)

    def borrow(wanted):
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if wanted(path.name) and "sba" not in path.name and not (packages / path.name).exists():
                link(packages / path.name, path)

    def sba(*words):
        command = [scripts / "sba", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    borrow(lambda name: not name.startswith("diffusers"))
    sample = "sample", "--model", MINI, "--adapter", "a.safetensors", "--output", "a.png"
    for words in (sample, train_arguments("a.safetensors")):
        refused = sba(*words)
        assert refused.returncode == 1
        assert 'pip install "comfyui-sba[diffusers]"' in refused.stderr.splitlines()[-1]
    borrow(lambda _: True)
    for words in (train_arguments("a.safetensors", "--steps", 2), [*sample, "--steps", "2"]):
        assert (done := sba(*words)).returncode == 0, done.stderr
    assert (tmp_path / "a.png").exists()


def test_comfyui_reads_the_registrys_metadata_and_has_nothing_to_install():
    import_comfyui()
    config = import_module("comfy_config.config_parser").extract_node_configuration(str(ROOT))
    assert config.tool_comfy.publisher_id and config.tool_comfy.display_name == "ComfyUI-SBA"
    assert config.project.supported_comfyui_version == ">=0.30.0"
    assert config.project.license.text == "MIT"
    assert all(line[0] == "#" for line in (ROOT / "requirements.txt").read_text().splitlines())
