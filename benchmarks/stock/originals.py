"""What TRADES, MART and robust_overfitting compute, pass for pass, in plain PyTorch.

They keep the originals' wasted work, since that is what a user who swaps the import is spared.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Objective = Callable[[Tensor], Tensor]


def _jitter(x: Tensor) -> Tensor:
    return 0.001 * torch.randn(x.shape, dtype=x.dtype).to(x.device)


def _lengths(images: Tensor) -> Tensor:
    return images.flatten(1).norm(dim=1).view(-1, 1, 1, 1)


def _summed_kl(adversarial: Tensor, clean: Tensor) -> Tensor:
    return F.kl_div(adversarial.log_softmax(1), clean.softmax(1), reduction="sum")


def _sign_ascent(objective: Objective, x: Tensor, step: float, eps: float, steps: int) -> Tensor:
    point = x.detach() + _jitter(x)
    for _ in range(steps):
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(objective(point.requires_grad_()), point)
        point = (point.detach() + step * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return point


def _unit_ascent(objective: Objective, x: Tensor, eps: float, steps: int) -> Tensor:
    delta = _jitter(x)
    for _ in range(steps):
        with torch.enable_grad():
            objective(x + delta.requires_grad_()).backward()
        assert delta.grad is not None
        delta = delta.detach() + 2 * eps / steps * delta.grad / _lengths(delta.grad)
        delta = (x + delta).clamp(0, 1) - x
        delta = delta * (eps / _lengths(delta)).clamp_max(1)
    return x + delta


def trades_loss(
    model: nn.Module,
    x_natural: Tensor,
    y: Tensor,
    optimizer: torch.optim.Optimizer,
    step_size: float = 0.003,
    epsilon: float = 0.031,
    perturb_steps: int = 10,
    beta: float = 1.0,
    distance: str = "l_inf",
) -> Tensor:
    def divergence(point: Tensor) -> Tensor:
        return _summed_kl(model(point), model(x_natural))

    model.eval()
    if distance == "l_inf":
        point = _sign_ascent(divergence, x_natural, step_size, epsilon, perturb_steps)
    else:
        point = _unit_ascent(divergence, x_natural, epsilon, perturb_steps)
    model.train()
    optimizer.zero_grad()
    return F.cross_entropy(model(x_natural), y) + beta * divergence(point.clamp(0, 1)) / len(y)


def mart_loss(
    model: nn.Module,
    x_natural: Tensor,
    y: Tensor,
    optimizer: torch.optim.Optimizer,
    step_size: float = 0.007,
    epsilon: float = 0.031,
    perturb_steps: int = 10,
    beta: float = 6.0,
    distance: str = "l_inf",
) -> Tensor:
    model.eval()
    point = _sign_ascent(
        lambda at: F.cross_entropy(model(at), y), x_natural, step_size, epsilon, perturb_steps
    )
    model.train()
    optimizer.zero_grad()
    p, logits = model(x_natural).softmax(1), model(point.clamp(0, 1))
    q = logits.softmax(1)
    first, second = q.topk(2).indices.unbind(1)
    rival = torch.where(first == y, second, first)
    boosted = F.cross_entropy(logits, y) + F.nll_loss((1.0001 - q + 1e-12).log(), rival)
    divergences = F.kl_div((q + 1e-12).log(), p, reduction="none").sum(1)
    return boosted + beta * (divergences * (1.0000001 + F.nll_loss(p, y, reduction="none"))).mean()


def attack_pgd(
    model: nn.Module,
    X: Tensor,
    y: Tensor,
    epsilon: float,
    alpha: float,
    attack_iters: int,
    restarts: int,
    norm: str,
    early_stop: bool = False,
    mixup: bool = False,
    y_a: Tensor | None = None,
    y_b: Tensor | None = None,
    lam: float | None = None,
    *,
    normalize: Callable[[Tensor], Tensor],
) -> Tensor:
    def losses(logits: Tensor) -> Tensor:
        if not mixup:
            return F.cross_entropy(logits, y, reduction="none")
        assert y_a is not None and y_b is not None and lam is not None
        first, second = (F.cross_entropy(logits, labels, reduction="none") for labels in (y_a, y_b))
        return lam * first + (1 - lam) * second

    kept, highest = torch.zeros_like(X), X.new_zeros(len(X))
    for _ in range(restarts):
        if norm == "l_inf":
            delta = torch.empty_like(X).uniform_(-epsilon, epsilon)
        else:
            delta = torch.empty_like(X).normal_()
            delta *= torch.empty_like(_lengths(delta)).uniform_(0, 1) / _lengths(delta) * epsilon
        delta = delta.clamp(-X, 1 - X)
        for _ in range(attack_iters):
            logits = model(normalize(X + delta.requires_grad_()))
            moving = (logits.argmax(1) == y).view(-1, 1, 1, 1) if early_stop else None
            if moving is not None and not moving.any():
                break
            losses(model(normalize(X + delta)) if mixup else logits).mean().backward()
            gradient, delta = delta.grad, delta.detach()
            assert gradient is not None
            if norm == "l_inf":
                moved = (delta + alpha * gradient.sign()).clamp(-epsilon, epsilon)
            else:
                moved = delta + alpha * gradient / (_lengths(gradient) + 1e-10)
                moved = moved * (epsilon / _lengths(moved)).clamp_max(1)
            moved = moved.clamp(-X, 1 - X)
            delta = moved if moving is None else torch.where(moving, moved, delta)
        scores = losses(model(normalize(X + delta))).detach()
        kept[scores >= highest] = delta.detach()[scores >= highest]
        highest = torch.maximum(highest, scores)
    return kept
