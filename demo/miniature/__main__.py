"""Train the miniature SDXL from nothing and draw the demo's dataset.

python -m demo.miniature --vocabulary <ComfyUI>/comfy/sd1_tokenizer
"""

import argparse
import json
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import torch
from diffusers import AutoencoderKL, EulerDiscreteScheduler, StableDiffusionXLPipeline
from safetensors.torch import load_file, save_file

from . import world
from .denoiser import SCHEDULE, train_denoiser, write_tokenizers
from .vae import train_vae

DEMO = Path(__file__).parents[1]


def _save(name: str, part: Any, output: Path) -> None:
    """Store fp16 weights under a config that still says float32, the dtype to compute in."""
    part.save_pretrained(output / name)
    for file in (output / name).glob("*.safetensors"):
        halved = {key: tensor.half() for key, tensor in load_file(file).items()}
        save_file(halved, file, metadata={"format": "pt"})


def _write_index(output: Path) -> None:
    index = {
        "_class_name": StableDiffusionXLPipeline.__name__,
        "force_zeros_for_empty_prompt": False,
        "scheduler": ["diffusers", "EulerDiscreteScheduler"],
        "text_encoder": ["transformers", "CLIPTextModel"],
        "text_encoder_2": ["transformers", "CLIPTextModelWithProjection"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "tokenizer_2": ["transformers", "CLIPTokenizer"],
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
    }
    (output / "model_index.json").write_text(json.dumps(index, indent=2) + "\n")
    scheduler: Any = EulerDiscreteScheduler(**SCHEDULE, timestep_spacing="trailing")
    scheduler.save_pretrained(output / "scheduler")


def _draw_dataset(output: Path, rng: Random) -> None:
    """Every third pairing of shape and colour is held out of the training folder."""
    for index, (colour, shape) in enumerate(product(world.COLOURS, world.SHAPES)):
        folder = output / ("held_out" if index % 3 == 0 else "dataset")
        folder.mkdir(parents=True, exist_ok=True)
        picture = world.sunset(shape, colour, rng, rng.choice([128, 144, 160]))
        picture.save(folder / f"{colour}_{shape}.png", optimize=True)
        (folder / f"{colour}_{shape}.txt").write_text(f"a {colour} {shape}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabulary", type=Path, required=True, help="CLIP's tokenizer folder")
    parser.add_argument("--output", type=Path, default=DEMO)
    parser.add_argument("--vae-steps", type=int, default=3500)
    parser.add_argument("--unet-steps", type=int, default=5000)
    args = parser.parse_args()
    model = args.output / "mini_sdxl"

    _draw_dataset(args.output, Random(0))
    write_tokenizers(args.vocabulary, model)
    _write_index(model)
    if not (model / "vae").exists():
        torch.manual_seed(1)
        _save("vae", train_vae(args.vae_steps, Random(1)), model)
    vae = AutoencoderKL.from_pretrained(model / "vae")
    torch.manual_seed(2)
    for name, part in train_denoiser(vae, model, args.unet_steps, Random(2)).items():
        _save(name, part, model)


if __name__ == "__main__":
    main()
