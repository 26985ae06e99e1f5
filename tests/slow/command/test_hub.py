"""Models that are named by their Hugging Face id."""

import os
import shutil
import subprocess

from support import (
    MINI,
    SBA,
    SMALL_PICTURE,
    pixels,
    sampled,
)


def test_a_hub_id_is_read_from_the_hubs_cache_or_refused_in_one_line(tmp_path):
    cached, commit = tmp_path / "hub" / "models--someone--mini", "0" * 40
    shutil.copytree(MINI, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    offline = os.environ | {"HF_HUB_CACHE": str(cached.parent), "HF_HUB_OFFLINE": "1"}

    def run(model, env):
        line = [SBA, "sample", "--model", model, "--output", "a.png", *SMALL_PICTURE]
        return subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert "Hugging Face did not give it" in run("someone/else", offline).stderr.splitlines()[-1]
    refused = run("stabilityai/sdxl-vae", os.environ).stderr.splitlines()[-1]
    assert "stabilityai/sdxl-vae is not a diffusers model folder" in refused
    assert run("someone/mini", offline).returncode == 0
    assert (pixels(tmp_path / "a.png") == sampled(tmp_path / "b.png")).all()
