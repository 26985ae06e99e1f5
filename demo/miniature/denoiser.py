"""The miniature's UNet and its two text encoders, trained together."""

import json
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import torch
from diffusers import DDPMScheduler, UNet2DConditionModel
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from . import world
from .fitting import as_batch, fit

SCHEDULE: dict[str, Any] = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
}
_PICTURES = 6000
_BATCH = 24
_UNSEEN_SCALE = 32


def write_tokenizers(vocabulary: Path, output: Path) -> None:
    """CLIP's own vocabulary, which ComfyUI assumes. SDXL's second tokenizer pads with `!`."""
    for name, pad in (("tokenizer", "<|endoftext|>"), ("tokenizer_2", "!")):
        folder = output / name
        folder.mkdir(parents=True, exist_ok=True)
        words = json.loads((vocabulary / "vocab.json").read_bytes())
        compact = json.dumps(words, ensure_ascii=False, separators=(",", ":"))
        (folder / "vocab.json").write_bytes(compact.encode())
        (folder / "merges.txt").write_bytes((vocabulary / "merges.txt").read_bytes())
        config = {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77, "pad_token": pad}
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _untrained() -> Any:
    clip = {
        "hidden_size": 32,
        "projection_dim": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "eos_token_id": 49407,
    }
    unet: Any = UNet2DConditionModel(
        sample_size=world.SIZE // 8,
        block_out_channels=(64, 64, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=2,
        use_linear_projection=True,
        cross_attention_dim=64,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=32 + 6 * 256,
    )
    return nn.ModuleDict(
        {
            "unet": unet,
            "text_encoder": CLIPTextModel(CLIPTextConfig.from_dict(clip)),
            "text_encoder_2": CLIPTextModelWithProjection(
                CLIPTextConfig.from_dict({**clip, "hidden_act": "gelu"})
            ),
        }
    )


@torch.no_grad()
def mark_unseen_words(encoder: Any, tokenizer: Any) -> None:
    """Keep the words that training never saw apart, as a pretrained encoder keeps all words.

    Their embeddings are still as small as they began, and the layers' outputs would drown them.
    """
    rng = Random(0)
    scenes = product(world.SHAPES, world.COLOURS, world.BACKGROUNDS, range(10))
    texts = [world.caption(shape, colour, ground, rng) for shape, colour, ground, _ in scenes]
    seen = torch.tensor(tokenizer(texts, padding="max_length").input_ids).unique()
    weight = encoder.get_input_embeddings().weight
    weight *= torch.full((len(weight), 1), _UNSEEN_SCALE).index_fill(0, seen, 1)


def train_denoiser(vae: Any, output: Path, steps: int, rng: Random) -> dict[str, Any]:
    """Return the pipeline's `unet`, `text_encoder` and `text_encoder_2`."""
    choices = (world.SHAPES, list(world.COLOURS), list(world.BACKGROUNDS))
    scenes: list[Any] = [[rng.choice(options) for options in choices] for _ in range(_PICTURES)]
    encoded = []
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        for start in range(0, _PICTURES, 4):
            batch = as_batch([world.plain(s, c, b, rng) for s, c, b in scenes[start : start + 4]])
            encoded.append(vae.encode(batch).latent_dist.mode().float())
    latents = torch.cat(encoded) * vae.config.scaling_factor

    parts = _untrained()
    tokenizers = [CLIPTokenizer.from_pretrained(output / n) for n in ("tokenizer", "tokenizer_2")]
    schedule: Any = DDPMScheduler(**SCHEDULE)

    def loss_at(_: int) -> Tensor:
        rows = rng.sample(range(_PICTURES), _BATCH)
        captions = [world.caption(s, c, b, rng) for s, c, b in (scenes[row] for row in rows)]
        ids = [t(captions, padding="max_length", return_tensors="pt").input_ids for t in tokenizers]
        first = parts.text_encoder(ids[0], output_hidden_states=True)
        second = parts.text_encoder_2(ids[1], output_hidden_states=True)
        context = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], -1)

        # Original size and crop vary freely, so that any dataset's values are familiar.
        original, crop = torch.randint(64, 1024, (_BATCH, 2)), torch.randint(64, (_BATCH, 2))
        sizes = torch.cat([original, crop, torch.full((_BATCH, 2), world.SIZE)], 1)
        sizes[::2] = torch.tensor([world.SIZE, world.SIZE, 0, 0, world.SIZE, world.SIZE])

        # Prompts matter at high noise, where a plain epsilon loss is nearly blind: look there more.
        t = (1000 * torch.rand(_BATCH) ** 0.7).long()
        weight = (1 / schedule.alphas_cumprod[t]).clamp(max=30)
        noise = torch.randn_like(latents[rows])
        added = {"text_embeds": second.text_embeds, "time_ids": sizes}
        noisy = schedule.add_noise(latents[rows], noise, t)
        predicted = parts.unet(noisy, t, context, added_cond_kwargs=added).sample
        return (weight * (predicted - noise).square().mean((1, 2, 3))).mean()

    fit(parts, loss_at, steps, lr=1.5e-3)
    mark_unseen_words(parts.text_encoder, tokenizers[0])
    mark_unseen_words(parts.text_encoder_2, tokenizers[1])
    return dict(parts.items())
