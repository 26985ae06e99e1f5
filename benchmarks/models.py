"""One set of random UNet weights, shared by every model that a run builds in either host."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.checkpoints import empty_unet, random_unet_weights
from harness.inprocess import import_comfyui, import_from_pack


class Case(NamedTuple):
    resolution: int
    batch: int

    def __str__(self) -> str:
        return f"{self.resolution} px, batch {self.batch}"


class Inputs(NamedTuple):
    latents: Tensor
    context: Tensor
    pooled: Tensor
    sizes: Tensor


class Models:
    def __init__(self, config: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        self._shape = import_from_pack("nodes.host.diffusers_folder").unet_config(config)
        stored = random_unet_weights(empty_unet(config))
        self.weights = {
            key.removeprefix("model.diffusion_model."): stored.pop(key).to(dtype)
            for key in list(stored)
        }

    def comfy(self, disable_dynamic: bool = True) -> Any:
        """A MODEL. ComfyUI's trainer asks for a second one, which gets the same weights."""
        comfy = import_comfyui()
        config = comfy.supported_models.SDXL(self._shape)
        config.unet_config.update(self._shape)
        config.set_inference_dtype(self.dtype, None)  # no host may compute in a wider format
        base = config.get_model({}, device="meta")
        base.diffusion_model.load_state_dict(self.weights, assign=True)
        base.device = torch.device("cpu")
        model = comfy.model_patcher.ModelPatcher(base, self.device, base.device)
        model.cached_patcher_init = self.comfy, ()
        return model

    def diffusers(self) -> Any:
        """A frozen UNet on the device."""
        from diffusers import UNet2DConditionModel

        with torch.device("meta"):
            unet: Any = UNet2DConditionModel.from_config(dict(self.config))
        names = import_comfyui().utils.unet_to_diffusers(self._shape)
        unet.load_state_dict({k: self.weights[names[k]] for k in unet.state_dict()}, assign=True)
        return unet.requires_grad_(False).to(self.device)

    def inputs(self, case: Case) -> Inputs:
        """On the CPU, with a caption of one chunk."""
        generator, side = torch.Generator().manual_seed(0), case.resolution
        added = self.config["projection_class_embeddings_input_dim"] - 6 * 256
        shapes = (4, side // 8, side // 8), (77, self.config["cross_attention_dim"]), (added,)
        latents, *text = (torch.randn(case.batch, *s, generator=generator) for s in shapes)
        context, pooled = (part.to(self.dtype) for part in text)
        sizes = torch.tensor([[side, side, 0, 0, side, side]] * case.batch)
        return Inputs(latents, context, pooled, sizes)

    def comfy_arguments(self, case: Case) -> tuple[Tensor, ...]:
        """For a direct call of ComfyUI's UNet, on the device."""
        latents, context, pooled, _ = self.inputs(case)
        y = torch.nn.functional.pad(pooled, (0, 6 * 256))
        arguments = latents.to(self.dtype), torch.full((case.batch,), 500), context, y
        return tuple(argument.to(self.device) for argument in arguments)
