"""The library on a compiled UNet."""

import pytest
import torch
from support import answer, locked_adapter
from torch.testing import assert_close

from sba_core import (
    apply_adapter,
)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch 2.7 cannot trace the adapter")
@pytest.mark.parametrize("how", ["whole", "by block"])
def test_a_compiled_unet_neither_drops_nor_keeps_an_adapter(unet, pipeline, how):
    adapter, base, graphs = locked_adapter(pipeline, "zwx"), answer(unet), []
    with apply_adapter(unet, adapter, force_open=True) as handle:
        whole, handle.strength = answer(unet), 0.5
        half = answer(unet)
    options = {"backend": lambda graph, _: graphs.append(graph) or graph}
    if how == "whole":
        unet = torch.compile(unet, fullgraph=True, **options)
    else:
        unet.compile_repeated_blocks(**options)
    assert torch.equal(answer(unet), base)
    with apply_adapter(unet, adapter, force_open=True) as handle:
        assert_close(answer(unet), whole)
        compiled = len(graphs)
        answer(unet, seed=1)
        assert 0 < len(graphs) == compiled
        handle.strength = 0.5
        assert_close(answer(unet), half)
    assert torch.equal(answer(unet), base)
