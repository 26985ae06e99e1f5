"""Hearing the prompts of the pipelines that use a UNet, which never sees their words itself."""

import gc
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..adapter.lock import Prompt
from ..model.prompts import PromptMemory
from .unet import uncompiled

# Is given the positive prompts' encodings [b, tokens, width], and each one's words.
PromptListener = Callable[[Tensor, list[Prompt]], None]


def pipelines_of(unet: nn.Module) -> list[Any]:
    """Find the pipelines that hold this UNet. It does not know them, so all are searched."""
    base = getattr(sys.modules.get("diffusers"), "DiffusionPipeline", ())
    pipelines = (each for each in gc.get_objects() if issubclass(type(each), base))
    return [
        pipeline
        for pipeline in pipelines
        if uncompiled(vars(pipeline).get("unet")) is unet and hasattr(pipeline, "encode_prompt")
    ]


class _EncodePrompt:
    """Stands in for one pipeline's `encode_prompt`, for as long as anything listens."""

    def __init__(self, pipeline: Any) -> None:
        self.earlier = vars(pipeline).get("encode_prompt")
        self.listeners: list[PromptListener] = []
        self._encode, self._memory = pipeline.encode_prompt, PromptMemory()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(self._encode).bind(*args, **kwargs).arguments
        encoded = self._encode(*args, **kwargs)
        positives = encoded[0]
        if given.get("prompt_embeds") is None:
            for row, context in enumerate(positives):
                texts = [
                    each if isinstance(each, str) else each[row * len(each) // len(positives)]
                    for each in (given["prompt"], given.get("prompt_2") or given["prompt"])
                ]
                self._memory.remember(context, texts)
        prompts: list[Prompt] = list(map(self._memory.read, positives))
        for listener in self.listeners:
            listener(positives, prompts)
        return encoded


def listen(pipeline: Any, listener: PromptListener) -> Callable[[], None]:
    """Tell `listener` of each prompt that the pipeline encodes. Return what ends that."""
    if not isinstance(encode := pipeline.encode_prompt, _EncodePrompt):
        vars(pipeline)["encode_prompt"] = encode = _EncodePrompt(pipeline)
    encode.listeners.append(listener)

    def stop() -> None:
        encode.listeners.remove(listener)
        if not encode.listeners and pipeline.encode_prompt is encode:
            del vars(pipeline)["encode_prompt"]
            if encode.earlier:
                vars(pipeline)["encode_prompt"] = encode.earlier

    return stop
