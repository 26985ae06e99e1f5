"""Adalite (euclaise, 2023): Adafactor's factored second moment with LAMB's trust ratio."""

import weakref
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT
from torch.utils.hooks import RemovableHandle

from .rounding import rounded_at_random
from .whitening import whitened

# The published step is proportional to the weight's norm, which is zero in a new adapter; its
# eps swamps an adapter's squared gradients; and centralising takes one rank from lora_B.
ADAPTER_PRESET: dict[str, Any] = {"trust_ratio": False, "centralize": False, "eps": 1e-30}

_PART = 2**20  # elements. A larger tensor is updated some rows at a time, to spare fp32 copies


class StackedParameter(nn.Parameter):
    """Several layers' tensors along a first axis. Adalite keeps each layer's statistics apart."""


class Adalite(torch.optim.Optimizer):
    """The defaults are the published algorithm. Pass `**ADAPTER_PRESET` to train an adapter.

    With `fused=True` each parameter is updated, and its gradient freed, during `backward()`.
    The weights are the same as with `step()`, but nothing can read, accumulate, clip or
    unscale the gradients first.

    With `whiten=True` each matrix's gradient first has its singular values evened out.

    16-bit weights are rounded at random, so that updates smaller than their spacing add up.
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
        theta, g = p.detach(), p.grad.to_dense()
        if not isinstance(p, StackedParameter):
            theta, g = torch.atleast_1d(theta)[None], torch.atleast_1d(g)[None]
        whiten = group["whiten"] and g.ndim == 3
        whole = whiten or g.ndim == 2 or isinstance(p, StackedParameter)
        rows = g.shape[1] if whole else max(1, _PART // g[0, 0].numel())
        parts = [slice(start, start + rows) for start in range(0, g.shape[1], rows)]
        g = whitened(_wide(g)) if whiten else g
        skip = None if self.found_inf is None else self.found_inf.bool()
        _step(theta, g, parts, state=self.state[p], group=group, skip=skip)


def _step_in_backward(owner: weakref.ref[Adalite], group: int, p: Tensor) -> None:
    if (optimizer := owner()) is not None:
        optimizer._update(p, optimizer.param_groups[group])
        p.grad = None


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _step(
    weights: Tensor,
    gradient: Tensor,
    parts: list[slice],
    state: dict[str, Any],
    group: dict[str, Any],
    skip: Tensor | None,
) -> None:
    """Apply the article's equations to a stack [n, rows, ...] of n independent tensors."""
    axes, size = tuple(range(1, gradient.ndim)), gradient[0].numel()
    state["step"] = t = state.get("step", 0) + 1
    beta, factored = 1 - t ** -group["beta_decay"], len(axes) == 2
    v = state.get("second_moment")  # [n, 1, columns] if factored

    def norm(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dim=axes, keepdim=True)

    def unless_skipped(new: Tensor, old: Tensor | None) -> Tensor:
        return new if skip is None else torch.where(skip, 0.0 if old is None else old, new)

    def preconditioned(rows: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return these rows' theta, g, new second moment, and m = g / sqrt(u)."""
        theta, g = _wide(weights[:, rows]), _wide(gradient[:, rows])
        if group["centralize"] and size > 1:  # 1. Centralise: g -= mean(g)
            g = g - g.mean(axes[1:] or axes, keepdim=True)
        # 2. Second moment: u = beta * v + (1 - beta) * g^2 + eps, kept as column means if factored.
        earlier = 0.0 if v is None else beta * (v if factored else v[:, rows])
        u = g.square().mul_(1 - beta).add_(earlier + group["eps"])
        moment = u.mean(1, keepdim=True) if factored else u.clone()
        return theta, g, moment, u.rsqrt_().mul_(g)  # 3. Precondition: m = g / sqrt(u)

    # The norms are the whole tensor's, so a tensor in parts is gone through twice.
    moments, norms = [], []
    for rows in parts:
        theta, g, moment, m = preconditioned(rows)
        moments.append(moment * (g.shape[1] / gradient.shape[1]) if factored else moment)
        norms.append(torch.stack([norm(theta), norm(g), norm(m)]))
    theta_norm, g_norm, m_norm = reduce(torch.hypot, norms)
    moment = reduce(torch.add, moments) if factored else torch.cat(moments, 1)
    usable = (theta_norm > 0) & (g_norm > 0)
    # The factors of steps 4 and 5: max(1, RMS(m)), |theta| / |g|, and 1 - 1 / |theta|.
    clip = (m_norm / size**0.5).clamp_(min=1) if group["rms_clip"] else 1.0
    trust = torch.where(usable, theta_norm / g_norm, 1.0) if group["trust_ratio"] else None
    pull = torch.where(usable, 1 - 1 / theta_norm, 0.0)

    for rows in parts:
        if len(parts) > 1:
            theta, _, _, m = preconditioned(rows)
        # 4. Clip the update's RMS, and apply the trust ratio: m *= trust / clip.
        m /= clip if trust is None else clip / trust
        # 5. Decay the weights toward a norm of 1: m += weight_decay * pull * theta.
        m.addcmul_(theta, pull, value=group["weight_decay"])
        if group["momentum"]:  # 6. Momentum: m becomes its moving average
            if "average" not in state:
                state["average"] = m.new_zeros(gradient.shape)
            average = state["average"][:, rows]
            m = average.lerp(m, 1 - group["momentum"])
            average.copy_(unless_skipped(m, average))
        # 7. Update: theta -= lr * m.
        theta.sub_(m if skip is None else m.masked_fill_(skip, 0), alpha=group["lr"])
        if theta.dtype != weights.dtype:
            weights[:, rows] = rounded_at_random(theta, weights.dtype, seed=t * size + rows.start)
    state["second_moment"] = unless_skipped(moment, v)
