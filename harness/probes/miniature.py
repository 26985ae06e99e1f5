"""Adds the miniature's shape to those that ComfyUI's checkpoint loaders know, as packs do."""

import json
from pathlib import Path
from typing import Any, ClassVar

import comfy.sdxl_clip
import comfy.supported_models

_FOLDER = Path(__file__).with_name("ComfyUI-SBA") / "demo" / "mini_sdxl"
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def _encoders(model_options: dict[str, Any], **options: Any) -> Any:
    for name, part in (("clip_l", "text_encoder"), ("clip_g", "text_encoder_2")):
        config = json.loads((_FOLDER / part / "config.json").read_bytes())
        own = {key: config[key] for key in (*_SIZES, "projection_dim", "hidden_act")}
        model_options = {**model_options, f"{name}_model_config": own}
    return comfy.sdxl_clip.SDXLClipModel(model_options=model_options, **options)


class Miniature(comfy.supported_models.SDXL):
    unet_config: ClassVar = {"model_channels": 64, "context_dim": 64, "adm_in_channels": 1568}
    unet_extra_config: ClassVar = {"num_heads": -1, "num_head_channels": 32}

    def clip_target(self, state_dict: Any = None) -> Any:
        target = super().clip_target()
        target.clip = _encoders
        return target


comfy.supported_models.models.append(Miniature)
NODE_CLASS_MAPPINGS: dict[str, Any] = {}
