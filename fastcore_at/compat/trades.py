"""`trades_loss` and `mart_loss`, as in their papers' repositories. Only the attack is ours to speed up."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastcore_at.compat.arguments import LOWER_CASE_NORMS, count, images_for, number, pick, radius
from fastcore_at.compat.ascent import Ascent, Direction, Given
from fastcore_at.compat.runner import run
from fastcore_at.engine.trials import generator_states
from fastcore_at.kernels.perturb import Norm
from fastcore_at.methods.network import at_least_fp32
from fastcore_at.methods.trades import mart_additions

_START_NOISE = 0.001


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
    """The loss with its graph. Leaves the model in train mode, and the optimiser's gradients cleared."""
    norm, x = pick("distance", distance, LOWER_CASE_NORMS), images_for(model, x_natural, y)
    if norm == "l2":
        step_size = 2 * epsilon / max(perturb_steps, 1)
    x_adv = _attack(model, x, y, norm, "astray", step_size, epsilon, perturb_steps)
    optimizer.zero_grad()

    before = generator_states(x.device)
    clean = at_least_fp32(model(x_natural))
    is_random = not all(map(torch.equal, before.values(), generator_states(x.device).values()))
    adversarial = at_least_fp32(model(x_adv))
    # Without dropout the third pass repeats the first, and only its running statistics are needed.
    with torch.set_grad_enabled(is_random and torch.is_grad_enabled()):
        again = at_least_fp32(model(x_natural))
    log_p = (again if is_random else clean).log_softmax(1)
    robust = F.kl_div(adversarial.log_softmax(1), log_p, reduction="batchmean", log_target=True)
    return F.cross_entropy(clean, y) + beta * robust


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
    """The loss with its graph. Leaves the model in train mode, and the optimiser's gradients cleared."""
    pick("distance", distance, {"l_inf": None})
    x = images_for(model, x_natural, y)
    x_adv = _attack(model, x, y, "linf", "away", step_size, epsilon, perturb_steps)
    optimizer.zero_grad()

    clean, adversarial = at_least_fp32(model(x_natural)), at_least_fp32(model(x_adv))
    true = torch.zeros_like(clean).scatter_(1, y[:, None], 1.0)
    return F.cross_entropy(adversarial, y) + mart_additions(clean, adversarial, true, beta).mean()


def _attack(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    norm: Norm,
    direction: Direction,
    step_size: float,
    eps: float,
    steps: int,
) -> Tensor:
    ascent = Ascent(norm, count("perturb_steps", steps), direction, box_first=norm == "l2")
    start = x + _START_NOISE * torch.randn(x.shape, dtype=x.dtype, device=x.device)
    given = Given(x, start, radius(eps, norm), number("step_size", step_size), y)
    model.eval()
    try:
        return run(model, ascent, given).point.clamp_(0, 1)
    finally:
        model.train()
