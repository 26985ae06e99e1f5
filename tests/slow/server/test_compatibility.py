"""The rows of docs/compatibility.md that compile, or that need a server of their own."""

import pytest
from support import saved
from twins import around, bare, check, install_twins, lora, patch

from harness.graph import Graph
from harness.server import running_server
from sba_core import load_adapter


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_torch_compile(server, shared_pipeline, first):
    install_twins(server, shared_pipeline.unet, "twin")
    said = len(server.log())
    check(server, around(patch("TorchCompileModel", backend="cudagraphs"), first))
    assert server.log()[said:].count("runs uncompiled") == 1  # of the four samplings


def test_fp8(shared_pipeline, tmp_path):
    """Against a LoRA that is not merged, as fp8 would round a merged one."""
    with running_server(tmp_path, "--cpu", "--fp8_e4m3fn-unet") as server:
        install_twins(server, shared_pipeline.unet, "twin")
        check(server, around(bare, True), lora=lambda *a: lora(*a, "LoraLoaderBypassModelOnly"))
        assert "torch.float8_e4m3fn" in server.log()
        graph = Graph()
        node = graph.train(graph.dataset(), "fp8", steps=2)
        assert load_adapter(saved(server, server.run(graph)[node.id])).lora_B[0].any()


def test_the_node_trains_in_8_bits_as_the_device_does_by_default(server):
    graph = Graph()
    node = graph.train(graph.dataset(), "eight", steps=2, batch_size=8, precision="8")
    shown = server.run(graph)[node.id]
    assert "in 8 bits" in shown["text"][0]
    assert load_adapter(saved(server, shown)).lora_B[0].any()
