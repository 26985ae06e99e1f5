"""Forward and backward as one CUDA graph for each shape of batch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def _shapes(inputs: Sequence[Tensor]) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in inputs)


class CudaGraphs:
    """Stands in for `backward`, which adds to gradients that must from now on stay allocated.

    The graphs share one pool of memory, so a result is valid only until the next call.
    """

    def __init__(
        self, backward: Callable[..., Tensor], examples: Sequence[Sequence[Tensor]]
    ) -> None:
        """`examples`, largest first, become the graphs' own inputs."""
        # Every warm-up comes before any capture, or its memory would be needed beside the pool's.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for inputs in examples:
                backward(*inputs)
        torch.cuda.current_stream().wait_stream(stream)

        self._graphs = {}
        pool = torch.cuda.graph_pool_handle()
        for inputs in examples:
            graph = torch.cuda.CUDAGraph()
            # ComfyUI's server asks for the card's state from other threads.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = backward(*inputs)
            self._graphs[_shapes(inputs)] = graph, inputs, result

    def __call__(self, *inputs: Tensor) -> Tensor:
        graph, own, result = self._graphs[_shapes(inputs)]
        for target, source in zip(own, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        return result

    def close(self) -> None:
        self._graphs.clear()
