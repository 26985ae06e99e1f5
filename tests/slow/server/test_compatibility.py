"""The rows of docs/compatibility.md that compile, or that need a server of their own."""

import pytest
from support import saved
from twins import around, bare, check, install_twins, lora, patch

from harness.graph import Graph
from harness.server import running_server
from sba_core import load_adapter


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_torch_compile(server, first):
    check(server, around(patch("TorchCompileModel", backend="cudagraphs"), first))
    assert "runs uncompiled" in server.log()


def test_fp8(shared_pipeline, tmp_path):
    """Against a LoRA that is not merged, as fp8 would round a merged one."""
    with running_server(tmp_path, "--fp8_e4m3fn-unet") as server:
        install_twins(server, shared_pipeline.unet, "twin")
        check(server, around(bare, True), lora=lambda *a: lora(*a, "LoraLoaderBypassModelOnly"))
        assert "torch.float8_e4m3fn" in server.log()
        graph = Graph()
        node = graph.train(graph.dataset(), "fp8", steps=2)
        assert load_adapter(saved(server, server.run(graph)[node.id])).lora_B[0].any()
