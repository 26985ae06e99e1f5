"""What users have stored opens whole, and gives what it gave. See stored/README.md."""

import json
import shutil

from safetensors.torch import load_file
from support import DATASET, MINI, STORED, same_weights
from torch.testing import assert_close

from harness.graph import Graph
from sba_core import load_adapter, save_adapter
from sba_core.adapter.file import read_metadata
from sba_core.cli import main

FIRST = STORED / "1"
RUN = "--trigger sunset --rank 2 --num-bases 2 --steps 8 --lr 0.02 --ema 0.5 --validate-every 2"


def train(folder, *more):
    paths = ["--model", MINI, "--dataset", DATASET, "--output", folder / "adapter.safetensors"]
    return main(["train", *map(str, paths), *RUN.split(), *more])


def sampling(name):
    graph = Graph()
    return graph, graph.sample(graph.load_adapter(name)[0], "sunset, a red circle", 64, steps=4)


def assert_as_stored(latent):
    assert_close(latent, load_file(FIRST / "latent.safetensors")["latent"], atol=0.02, rtol=0)


def test_the_adapter(server):
    adapter = load_adapter(FIRST / "adapter.safetensors")
    assert (adapter.rank, adapter.metadata["sba_trigger"], bool(adapter.lock)) == (
        2,
        "sunset",
        True,
    )
    path = shutil.copy(FIRST / "adapter.safetensors", server.base / "models/sba/old.safetensors")
    try:
        assert_as_stored(*server.latents(*sampling(path.name)))
    finally:
        path.unlink()


def test_the_run_state(tmp_path, capsys):
    (tmp_path / "copied").mkdir()
    shutil.copy(FIRST / "step_4.sba-run", tmp_path / "copied")
    assert train(tmp_path) == 0
    assert "Resuming from step 4" in capsys.readouterr().out
    ours, stored = (load_adapter(folder / "adapter.safetensors") for folder in (tmp_path, FIRST))
    for p, q in zip(ours.parameters(), stored.parameters(), strict=True):
        assert (p - q).norm() < 0.01 * q.norm()


def test_the_adapters_recipe(tmp_path):
    paths = ["--model", MINI, "--dataset", DATASET, "--output", tmp_path / "a.safetensors"]
    assert main(list(map(str, ["train", *paths, "--recipe", FIRST / "adapter.safetensors"]))) == 0
    assert load_adapter(tmp_path / "a.safetensors").metadata["sba_steps"] == "8"


def test_the_workflow(tab):
    """A later release may add inputs, but no stored value may move or change."""
    tab.open(json.loads((FIRST / "workflow.json").read_bytes()))
    queued = tab.prompt()
    for key, node in json.loads((FIRST / "prompt.json").read_bytes()).items():
        assert queued[key]["class_type"] == node["class_type"]
        assert {name: queued[key]["inputs"][name] for name in node["inputs"]} == node["inputs"]
    assert any("images" in shown for shown in tab.run().values())


def test_the_bundle(new_tab, server):
    (tab := new_tab()).drop(FIRST / "bundle.sba.zip")
    tab.wait("document.querySelector('.sba-card')?.textContent.includes('Rank 2')")
    (shown,) = (each for each in tab.run().values() if "latents" in each)
    assert_as_stored(load_file(server.file(shown["latents"][0]))["latent_tensor"])


def test_an_adapter_of_format_1_is_locked_to_its_trigger_and_stays_in_that_format(tmp_path):
    adapter = load_adapter(FIRST / "adapter.safetensors")
    assert adapter.acts_on("a (Sunset:0.2)") and not adapter.acts_on("sunsets")
    save_adapter(adapter, tmp_path / "a.safetensors")
    assert read_metadata(tmp_path / "a.safetensors")["sba_format"] == "1"


def test_the_adapter_of_format_2():
    assert read_metadata(STORED / "2/adapter.safetensors")["sba_format"] == "2"
    adapter = load_adapter(STORED / "2/adapter.safetensors")
    assert same_weights(adapter, load_adapter(FIRST / "adapter.safetensors"))
    assert [adapter.acts_on(text) for text in ("sunset", "red_sky", "red")] == [True, True, False]
