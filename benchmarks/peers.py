"""The other trainers, each at rank 16 and at its fastest settings, and the frozen model alone."""

from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from harness.inprocess import import_comfyui
from sba_core import SBAError
from sba_core.adapter.layer import initial_tensors
from sba_core.adapter.unet import select_layers
from sba_core.diffusers.unet import view_of
from sba_core.memory.layers.regions import can_compile
from sba_core.settings import AdapterSettings

from .turn import Turn, plain_loop

_SHAPE = AdapterSettings()


def _adamw(unet: nn.Module, capturable: bool = False) -> torch.optim.Optimizer:
    trained = [p for p in unet.parameters() if p.requires_grad]
    return torch.optim.AdamW(trained, 1e-4, fused=True, capturable=capturable)


def peft(turn: Turn, checkpointing: bool, compiled: bool = False, graphed: bool = False) -> None:
    """A LoRA on the SBA's layers, in the UNet's own format, so that nothing is cast."""
    from peft import LoraConfig

    unet = turn.models.diffusers()
    layers = select_layers(view_of(unet), _SHAPE)
    unet.add_adapter(LoraConfig(r=_SHAPE.rank, lora_alpha=_SHAPE.rank, target_modules=layers))
    if checkpointing:
        unet.enable_gradient_checkpointing()
    if compiled:
        if not can_compile(turn.models.device):
            raise SBAError("torch.compile does not work here")
        torch.compiler.reset()  # or earlier turns' shapes would use up its allowance
        unet.compile_repeated_blocks(dynamic=False)
    plain_loop(turn, unet, _adamw(unet, graphed), warm_up=compiled, graphed=graphed)


class _ArticleLayer(nn.Module):
    """Each layer works out its own gate and mixing matrix, in every call."""

    def __init__(self, linear: Any, shared: dict[str, Tensor], gate_features: int) -> None:
        super().__init__()
        sizes = linear.in_features, linear.out_features, gate_features
        start = initial_tensors(*sizes, _SHAPE.rank, _SHAPE.num_bases)
        self.tensors = nn.ParameterList(t.to(linear.weight) for t in start.values())
        self.linear, self.shared = linear, shared

    def forward(self, x: Tensor) -> Tensor:
        A, B, bank, gate, bias = self.tensors
        z = torch.cat([self.shared["t_emb"], self.shared["c_emb"]], -1)
        M = torch.einsum("bk,kij->bij", F.linear(z, gate, bias).softmax(-1), bank)
        return self.linear(x) + F.linear(F.silu(F.linear(x, A) @ M.mT), B)


def article(turn: Turn) -> None:
    """The SBA as its article describes it: a wrapper on each layer, shared embeddings, AdamW."""
    unet = turn.models.diffusers()
    view = view_of(unet)
    shared = {"c_emb": turn.models.inputs(turn.case).pooled.to(turn.models.device)}
    view.time_mlp.register_forward_hook(lambda _, __, t_emb: shared.update(t_emb=t_emb))
    for name in select_layers(view, _SHAPE):
        unet.set_submodule(name, _ArticleLayer(view.linears[name], shared, view.t_dim + view.c_dim))
    plain_loop(turn, unet, _adamw(unet))


def comfy_trainer(turn: Turn, checkpointing: bool, bypass: bool) -> None:
    """ComfyUI's Train LoRA node itself. Its LoRA covers more layers, and that is not a setting."""
    comfy, model = import_comfyui(), turn.models.comfy()
    latents, context, pooled, _ = turn.models.inputs(turn.case)
    captions = zip(context[:, None], pooled[:, None], strict=True)
    started: list[None] = []

    def tick_before_the_first_call(executor: Any, *args: Any, **kwargs: Any) -> Any:
        if not started:
            started.append(turn.tick())  # type: ignore[func-returns-value]
        return executor(*args, **kwargs)

    model.add_wrapper(comfy.patcher_extension.WrappersMP.APPLY_MODEL, tick_before_the_first_call)
    settings = {
        "model": model,
        "latents": {"samples": latents},
        "positive": [[text, {"pooled_output": vector}] for text, vector in captions],
        "batch_size": turn.case.batch,
        "steps": turn.steps,
        "grad_accumulation_steps": 1,
        "learning_rate": 1e-4,
        "rank": _SHAPE.rank,
        "optimizer": "AdamW",
        "loss_function": "MSE",
        "seed": 0,
        "training_dtype": "none",  # the model's own, so that no weight is cast
        "lora_dtype": "bf16",
        "quantized_backward": False,
        "algorithm": "LoRA",
        "gradient_checkpointing": checkpointing,
        "checkpoint_depth": 2,
        "offloading": False,
        "existing_lora": "[None]",
        "bucket_mode": False,
        "bypass_mode": bypass,
    }
    node = import_module("comfy_extras.nodes_train").TrainLoraNode
    with register_optimizer_step_post_hook(lambda *_: turn.tick()):
        node.execute(**{name: [value] for name, value in settings.items()})


def floor(turn: Turn) -> None:
    """Forward and backward through ComfyUI's frozen UNet on torch's own layers, with no adapter."""
    unet = turn.models.comfy().model.diffusion_model.requires_grad_(False).to(turn.models.device)
    first = next(module for name, module in unet.named_modules() if name.endswith("proj_in"))
    first.register_forward_hook(lambda _, __, y: y.detach().requires_grad_())
    arguments = turn.models.comfy_arguments(turn.case)
    turn.tick()
    for _ in range(turn.steps):
        unet(*arguments).float().square().mean().backward()
        turn.tick()
