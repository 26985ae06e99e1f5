"""Slow float64 versions of both algorithms, written from the articles' equations alone."""

import torch


def sba(tensors, x, z):
    """One layer's residual, a sample at a time. `tensors` are named as in the file."""
    rows = []
    for x_b, z_b in zip(x, z, strict=True):
        logits = tensors["gate.weight"] @ z_b + tensors["gate.bias"]
        alpha = logits.exp() / logits.exp().sum()
        M = sum(a * basis for a, basis in zip(alpha, tensors["basis_bank"], strict=True))
        h = (x_b @ tensors["lora_A"].T) @ M.T
        rows.append((h / (1 + (-h).exp())) @ tensors["lora_B"].T)
    return torch.stack(rows)


def hook_sba(unet, layers, z, strength=1.0):
    """Add the slow residual to each named linear layer."""
    for name, tensors in layers.items():
        unet.get_submodule(name).register_forward_hook(
            lambda _, args, y, tensors=tensors: y + strength * sba(tensors, args[0], z)
        )


def adalite(theta, gradients, lr, eps=1e-5, momentum=0.0, centralize=True, trust_ratio=True):
    """One tensor after a step for each gradient, with lambda 0.01 and a decay exponent of 0.8."""
    theta = theta.double()
    v, average = torch.zeros_like(theta), torch.zeros_like(theta)
    for t, g in enumerate(gradients, 1):
        g = g.double()
        if centralize and g.numel() > 1:
            g = g - g.mean() if g.ndim == 1 else torch.stack([row - row.mean() for row in g])
        beta = 1 - t**-0.8
        u = (1 - beta) * g**2 + beta * v + eps
        v = u.mean(0).expand_as(u) if g.ndim == 2 else u
        m = g / u.sqrt()
        m = m / max(1.0, (m**2).mean().sqrt().item())
        theta_norm, g_norm = (theta**2).sum().sqrt(), (g**2).sum().sqrt()
        if theta_norm != 0 and g_norm != 0:
            ratio = theta_norm / g_norm if trust_ratio else 1
            m = ratio * m + 0.01 * (theta - theta / theta_norm)
        average = momentum * average + (1 - momentum) * m
        theta = theta - lr * average
    return theta
