"""Writing an adapter's nearest LoRA, under kohya's key names."""

import re
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save

from ..adapter.stacked import UNetAdapter
from ..data.captions import with_trigger
from ..errors import SBAError
from ..files import check_writable, write_new
from ..model.backbone import Backbone
from ..model.sampler import picture_size
from ..progress import Listener, ignore
from ..settings import ExportSettings
from ..triggers import names_a_trigger
from .lora_fit import fit_lora

_KEPT = ("title", "date", "resolution", "prediction_type", "trigger_phrase", "thumbnail")
_LAYER = re.compile(r"(down|up|mid)_blocks?(?:\.(\d+))?\.(attentions|resnets)\.(\d+)\.(.*)")


def kohya_names(layers: Iterable[str], of_unet: Iterable[str]) -> dict[str, str]:
    """Map layers to kohya's names, which count blocks straight on, as SDXL's checkpoint does."""
    to_a_level = 1 + sum(name.startswith("down_blocks.0.resnets.") for name in of_unet)
    names = {}
    for layer in layers:
        if not (found := _LAYER.fullmatch(layer)):
            raise SBAError(f"A LoRA has no place for this adapter's layer {layer}.")
        side, level, kind, place, rest = found.groups()
        inner = 1 if kind == "attentions" else 0
        if side == "mid":
            block = f"middle_block.{2 * int(place) + inner}"
        else:
            half, first = ("input", 1) if side == "down" else ("output", 0)
            block = f"{half}_blocks.{first + int(level) * to_a_level + int(place)}.{inner}"
        path = f"{block}.{rest.replace('time_emb_proj', 'emb_layers.1')}"
        names[layer] = "lora_unet_" + path.replace(".", "_")
    return names


def export_lora(
    backbone: Backbone,
    adapter: UNetAdapter,
    path: Path,
    settings: ExportSettings,
    listener: Listener = ignore,
) -> tuple[Path, str]:
    """Write the LoRA, and return its path and a report of how near it is."""
    prompt, trigger = settings.prompt, adapter.metadata.get("sba_trigger", "")
    prompt = prompt if names_a_trigger(prompt, trigger) else with_trigger(prompt, trigger)
    names = kohya_names((layer.name for layer in adapter.layers), backbone.unet.linears)
    check_writable(path)
    size = picture_size([adapter], settings.size, settings.size)
    lora, error = fit_lora(backbone, adapter, prompt, size, settings=settings, listener=listener)
    tensors: dict[str, torch.Tensor] = {}
    for layer, (down, up) in lora.items():
        parts = {"lora_down.weight": down, "lora_up.weight": up}
        parts["alpha"] = torch.tensor(float(adapter.rank))
        tensors |= {f"{names[layer]}.{part}": tensor for part, tensor in parts.items()}
    kept = (f"modelspec.{key}" for key in _KEPT)
    metadata = {
        **{key: adapter.metadata[key] for key in kept if key in adapter.metadata},
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.architecture": "stable-diffusion-xl-v1-base/lora",
        "modelspec.implementation": "ComfyUI-SBA",
        "ss_network_module": "networks.lora",
        "ss_network_dim": str(adapter.rank),
        "ss_network_alpha": str(adapter.rank),
        "sba_export_error": f"{error:.4f}",
    }
    path = write_new(path, save(tensors, metadata))
    lines = [
        f"Saved {path.name}",
        f"Its effect differs from the adapter's by {error:.0%}, on a new picture of this prompt.",
    ]
    if adapter.lock:
        lines.append("A LoRA has no lock: it acts on every prompt.")
    return path, "\n".join(lines)
