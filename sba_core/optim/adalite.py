"""Adalite (euclaise, 2023): Adafactor's factored second moment with LAMB's trust ratio."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT
from torch.utils.hooks import RemovableHandle

# The published step is proportional to the weight's norm, which is zero in a new adapter; its
# eps swamps an adapter's squared gradients; and centralising takes one rank from lora_B.
ADAPTER_PRESET: dict[str, Any] = {"trust_ratio": False, "centralize": False, "eps": 1e-30}


class StackedParameter(nn.Parameter):
    """Several layers' tensors along a first axis. Adalite keeps each layer's statistics apart."""


class Adalite(torch.optim.Optimizer):
    """The defaults are the published algorithm. Pass `**ADAPTER_PRESET` to train an adapter.

    With `fused=True` each parameter is updated, and its gradient freed, during `backward()`.
    The weights are the same as with `step()`, but nothing can read, accumulate, clip or
    unscale the gradients first.

    With `whiten=True` each matrix's gradient first has its singular values evened out.
    """

    # As in torch's fused optimizers: while this scalar is not 0, an update changes no tensor.
    found_inf: Tensor | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        eps: float = 1e-5,
        weight_decay: float = 0.01,
        beta_decay: float = 0.8,
        momentum: float = 0.0,
        centralize: bool = True,
        rms_clip: bool = True,
        trust_ratio: bool = True,
        fused: bool = False,
        whiten: bool = False,
    ) -> None:
        if not (lr >= 0 and eps > 0 and weight_decay >= 0 and beta_decay > 0 and 0 <= momentum < 1):
            raise ValueError(
                "Adalite needs lr >= 0, eps > 0, weight_decay >= 0, beta_decay > 0 "
                "and 0 <= momentum < 1."
            )
        self._fused = fused
        self._hooks: list[RemovableHandle] = []
        defaults = {
            "lr": lr,
            "eps": eps,
            "weight_decay": weight_decay,
            "beta_decay": beta_decay,
            "momentum": momentum,
            "centralize": centralize,
            "rms_clip": rms_clip,
            "trust_ratio": trust_ratio,
            "whiten": whiten,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._fused:
            # By index, as load_state_dict replaces the groups; weakly, so that an optimizer
            # which has been dropped stops updating.
            hook = partial(_step_in_backward, weakref.ref(self), len(self.param_groups) - 1)
            trained = (p for p in self.param_groups[-1]["params"] if p.requires_grad)
            self._hooks += [p.register_post_accumulate_grad_hook(hook) for p in trained]

    def unfuse(self) -> None:
        """Stop updating in backward. `step()` carries on from the same state."""
        self._fused = False
        while self._hooks:
            self._hooks.pop().remove()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for p in group["params"]:
                self._update(p, group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch rounds the state to each parameter's dtype, which would lose it in 16 bits.
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for index, p in zip(saved["params"], group["params"], strict=True):
                for key, value in state_dict["state"].get(index, {}).items():
                    if isinstance(value, Tensor):
                        self.state[p][key] = value.to(p.device, copy=True)

    @torch.no_grad()
    def _update(self, p: Tensor, group: dict[str, Any]) -> None:
        if p.grad is None:
            return
        state = self.state[p]
        state["step"] = state.get("step", 0) + 1
        dtype = torch.promote_types(p.dtype, torch.float32)
        theta, g = p.to(dtype), p.grad.to(dtype)
        if not isinstance(p, StackedParameter):
            theta, g = torch.atleast_1d(theta)[None], torch.atleast_1d(g)[None]
        before = dict(state)
        m = _direction(theta, _whitened(g) if group["whiten"] and g.ndim == 3 else g, state, group)
        if self.found_inf is not None:
            skip = self.found_inf.bool()
            for key in state.keys() - {"step"}:
                state[key] = torch.where(skip, before.get(key, 0.0), state[key])
            m.masked_fill_(skip, 0)
        p.sub_(m.reshape(p.shape), alpha=group["lr"])


def _step_in_backward(owner: weakref.ref[Adalite], group: int, p: Tensor) -> None:
    if (optimizer := owner()) is not None:
        optimizer._update(p, optimizer.param_groups[group])
        p.grad = None


def _whitened(g: Tensor) -> Tensor:
    """[n, rows, columns], with its singular values evened out by Muon's Newton-Schulz steps.

    A low-rank factor's gradient lies mostly along one or two directions, and the rest of its rank
    would hardly learn. The norm is kept, or a batch of one would lose its loss's weight.
    """

    def trace(x: Tensor) -> Tensor:
        return x.diagonal(dim1=1, dim2=2).sum(1).clamp_(min=1e-36)[:, None, None]

    tall = g.shape[1] > g.shape[2]
    with torch.autocast(g.device.type, enabled=False):
        # The steps run on the small Gram matrix, and their product W meets the gradient once.
        gram = g.mT @ g if tall else g @ g.mT
        gram /= trace(gram)
        W = eye = torch.eye(gram.shape[1], dtype=g.dtype, device=g.device)
        for _ in range(4):
            P = gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315).add_(eye, alpha=3.4445)
            W, gram = P @ W, P @ gram @ P
        W *= trace(gram).rsqrt_()
        return g @ W if tall else W @ g


def _direction(theta: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    """The article's m_t, for a stack [n, ...] of n independent tensors."""
    axes, size = tuple(range(1, g.ndim)), g[0].numel()

    def norm(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dim=axes, keepdim=True)

    if group["centralize"] and size > 1:
        g = g - g.mean(axes[1:] or axes, keepdim=True)
    beta = 1 - state["step"] ** -group["beta_decay"]
    u = g.square().mul_(1 - beta).add_(beta * state.get("second_moment", 0.0) + group["eps"])
    state["second_moment"] = u.mean(1, keepdim=True) if len(axes) == 2 else u.clone()

    m = u.rsqrt_().mul_(g)
    if group["rms_clip"]:
        m /= (norm(m) / size**0.5).clamp_(min=1)

    theta_norm, g_norm = norm(theta), norm(g)
    usable = (theta_norm > 0) & (g_norm > 0)
    if group["trust_ratio"]:
        m *= torch.where(usable, theta_norm / g_norm, 1.0)
    m.addcmul_(theta, torch.where(usable, 1 - 1 / theta_norm, 0.0), value=group["weight_decay"])

    if group["momentum"]:
        m = state["average"] = state.get("average", torch.zeros_like(m)).lerp(
            m, 1 - group["momentum"]
        )
    return m
