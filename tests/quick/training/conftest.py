"""A small dataset, and runs on it that can be stopped. A test file may define its own `run`."""

import pytest
from support import CPU, Cancelled, at_step, fit, read, texture

from sba_core.diffusers.backbone import DiffusersBackbone

SETTINGS = {"steps": 6, "batch_size": 2, "validate_every": 1}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for seed, size in enumerate([(64, 64)] * 3 + [(128, 64)] * 2):
        texture(size, seed).save(folder / f"{seed}.png")
        (folder / f"{seed}.txt").write_text(f"picture {seed}, red, round, " * (1 + 9 * (seed == 0)))
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(new_pipeline, folder, out):
    def run(listener=lambda _: None, pipeline=None, into=out, **settings):
        backbone = DiffusersBackbone(pipeline or new_pipeline(), CPU)
        dataset = read(folder, flip=True, shuffle_tags=True, tag_dropout=0.2)
        return fit(backbone, dataset, into, listener, **{**SETTINGS, **settings})

    return run


@pytest.fixture
def stop(run):
    def stop(step, **options):
        with pytest.raises(Cancelled):
            run(at_step(step), **options)

    return stop
