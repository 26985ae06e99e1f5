"""Long random walks, in each way that ComfyUI manages a card's memory."""

import pytest
import torch
from walk import Fresh, Job, Walk, actions, card_server

_CLASSIC = "--disable-dynamic-vram"
# ComfyUI's flags, and the card where it matters.
SERVERS = {
    "defaults": ([], {}),
    "dynamic VRAM off": ([_CLASSIC], {}),
    "lowvram": (["--lowvram"], {}),
    "lowvram, dynamic VRAM off": (["--lowvram", _CLASSIC], {}),
    "fast": (["--fast"], {}),
    "highvram": (["--highvram"], {}),
    "no bf16": ([], {"name": "NVIDIA GeForce RTX 2070", "capability": 75}),
    "no fp16": ([], {"name": "NVIDIA GeForce GTX 1660", "capability": 75, "gigabytes": 6}),
}


@pytest.fixture
def start(tmp_path, miniature_checkpoint, new_pipeline):
    def start(folder, *flags, **model):
        return card_server(tmp_path / folder, miniature_checkpoint, new_pipeline(), *flags, **model)

    return start


@pytest.mark.parametrize("name", SERVERS)
def test_a_walk_from_each_loader(start, name):
    (flags, model), number = SERVERS[name], list(SERVERS).index(name)
    with start("walked", *flags, **model) as server, start("other", *flags, **model) as other:
        fresh = Fresh(other)
        for stock in (True, False):
            first = Job(stock=stock, lora=number % 2 == stock)
            Walk(server, fresh).take(actions(seed=2 * number + stock + 1, length=20), first)


@pytest.mark.parametrize("kind", ["sample", "train", "inspect", "export"])
def test_a_server_that_has_freed_everything_gives_what_a_new_process_gives(start, kind):
    """The walks take the one for the other."""
    job = Job(kind, lora=True)
    with start("new") as server:
        first = job.run(server)
        Job("second_ksampler", stock=False, adapter="locked").run(server)
        exactly = {"rtol": 0, "atol": 0} if server.is_simulated else {"rtol": 0.05, "atol": 0.05}
        torch.testing.assert_close(Fresh(server)[job], first, **exactly)
