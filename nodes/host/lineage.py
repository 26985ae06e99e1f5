"""A MODEL's weights with their patches, and its `Lineage`."""

from collections.abc import Iterable
from typing import Any

import comfy.lora
import comfy.model_sampling
import torch
from comfy.weight_adapter import WeightAdapterBase
from torch import Tensor

from ...sba_core.adapter.stacked import UNetAdapter
from ...sba_core.model.lineage import Lineage, mark_of, sampled_layers, signs_of
from .bypass import bypass_adapters
from .trainable import is_quantised
from .unet import linear_paths


@torch.inference_mode()
def with_patches(patcher: Any, *prefixes: str) -> dict[str, Tensor]:
    """Return fp32 CPU copies of a few weights, with their merges and LoRAs applied."""
    found = type(patcher).get_key_patches(patcher, "diffusion_model.")  # an adapted one's refuses
    return {
        key: comfy.lora.calculate_weight(
            patches, weight.data.to("cpu", torch.float32, copy=True), key
        )
        for key, ((weight, _), *patches) in found.items()
        if key.startswith(prefixes)
    }


@torch.inference_mode()
def lineage_of(model: Any, adapters: Iterable[UNetAdapter]) -> Lineage:
    """Describe a MODEL that has these SBAs on it."""
    paths, signs = linear_paths(model), ""
    keys = [f"diffusion_model.{paths[name]}.weight" for name in sampled_layers(paths)]
    if not is_quantised(model):
        signs = signs_of(map(with_patches(model, *keys).__getitem__, keys))
    patches = (patch for each in model.patches.values() for patch in each)
    loras = [lora for strength, lora, *_ in patches if strength] + bypass_adapters(model)
    layers = [
        [weight for weight in lora.weights if isinstance(weight, Tensor)]
        for lora in loras
        if isinstance(lora, WeightAdapterBase)
    ]
    layers += [[stack[0]] for adapter in adapters for stack in adapter.lora_A]
    sampling = model.get_model_object("model_sampling")
    v_prediction = isinstance(sampling, comfy.model_sampling.V_PREDICTION)
    return Lineage(signs, frozenset(map(mark_of, layers)), v_prediction)
