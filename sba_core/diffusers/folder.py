"""The files of a diffusers folder. Needs no diffusers, so ComfyUI's loader uses it too."""

import json
from pathlib import Path
from typing import Any

from ..errors import SBAError

SDXL = Path(__file__).with_name("sdxl")  # its settings and vocabulary, without weights
PARTS = ("unet", "vae", "text_encoder", "text_encoder_2")  # those with weights


def read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise SBAError(f"Cannot read {path}. Download the model again. ({error})") from error


def check_sdxl_folder(folder: Path, name: str = "") -> None:
    if not (folder / "model_index.json").is_file():
        raise SBAError(
            f"{name or folder} is not a diffusers model folder: it has no model_index.json."
        )
    kind = read_config(folder / "model_index.json").get("_class_name")
    if kind != "StableDiffusionXLPipeline":
        raise SBAError(f"{name or folder.name} is not an SDXL base model: it holds a {kind}.")


def weight_files(part: Path) -> list[Path]:
    """List a part's safetensors files: the plain ones, else those of the fp16 variant."""
    files = sorted(part.glob("*.safetensors"))
    found = [f for f in files if "." not in f.stem] or [f for f in files if ".fp16" in f.stem]
    if not found:
        raise SBAError(f"{part} holds no .safetensors weights. Download the model again.")
    return found


def weights_variant(folder: Path) -> str | None:
    """Return "fp16" if any part needs it. diffusers still takes the others' plain files."""
    return "fp16" if any(".fp16" in weight_files(folder / part)[0].stem for part in PARTS) else None
