"""`attack_pgd`, as in Rice, Wong and Kolter's robust_overfitting and the many projects built on it."""

from collections.abc import Callable
from types import EllipsisType

import torch
from torch import Tensor, nn

from fastcore_at.compat.arguments import LOWER_CASE_NORMS, count, images_for, number, pick, radius
from fastcore_at.compat.ascent import Ascent, Given, random_start
from fastcore_at.compat.runner import run
from fastcore_at.compat.views import Affine
from fastcore_at.errors import InputError
from fastcore_at.kernels.layout import per_sample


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
    normalize: Callable[[Tensor], Tensor] | EllipsisType | None = ...,
) -> Tensor:
    """The perturbation with the highest loss over the restarts. The model's mode is left as it is.

    `normalize` is the function that the original reads from its module, or None if the model needs none.
    """
    kind = pick("norm", norm, LOWER_CASE_NORMS)
    if isinstance(normalize, EllipsisType):
        # A guess would attack another function than the one that is scored, and so flatter it.
        raise InputError(
            "attack_pgd cannot see your script's normalize function. Pass normalize=normalize, "
            "or normalize=None if the model takes images in [0, 1]."
        )
    x, eps = images_for(model, X, y), radius(epsilon, kind)
    given = Given(x, x, eps, number("alpha", alpha), y)
    if mixup:
        if y_a is None or y_b is None or lam is None:
            raise InputError("mixup needs y_a, y_b and lam.")
        images_for(model, X, y_a, y_b)
        given = given._replace(y=y_a, second_y=y_b, share=number("lam", lam))
    if normalize is not None:
        given = given._replace(**_as_affine(normalize, x)._asdict())
    spare_pass = bool(mixup) and any(module.training for module in model.modules())
    ascent = Ascent(kind, count("attack_iters", attack_iters), scored=True, spare_pass=spare_pass)

    best, highest = x, x.new_zeros(len(x))
    for _ in range(count("restarts", restarts)):
        start = random_start(x, eps, kind)
        point, losses = run(model, ascent, given._replace(start=start), y if early_stop else None)
        assert losses is not None
        # An output that is NaN is wrong, so no restart does better.
        losses = losses.nan_to_num(torch.inf, torch.inf)
        best = torch.where(per_sample(losses >= highest, x), point, best)
        highest = torch.maximum(highest, losses)
    return best - x


@torch.no_grad()
def _as_affine(normalize: Callable[[Tensor], Tensor], x: Tensor) -> Affine:
    """Read anew at each call, since a graph would freeze whatever the function refers to."""
    shift = normalize(torch.zeros_like(x[:1])).to(x.dtype)
    scale, wanted = normalize(torch.ones_like(x[:1])).to(x.dtype) - shift, normalize(x.clone())
    if wanted.shape != x.shape or ((x * scale + shift - wanted).abs() > 1e-4 * scale.abs()).any():
        raise InputError(
            "normalize must scale and shift each pixel, as (x - mean) / std does. "
            "Put any other preprocessing inside the model."
        )
    return Affine(scale, shift)
