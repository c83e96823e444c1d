"""What each of our kernels replaces. The stock methods are made of these too."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.sgd import sgd

Amount = float | Tensor

# A small rate keeps the weights finite on random labels. It does not change the work.
RATE, MOMENTUM, WEIGHT_DECAY = 1e-3, 0.9, 5e-4


def project_linf(point: Tensor, x: Tensor, eps: Amount) -> Tensor:
    return point.clamp(x - eps, x + eps).clamp_(0, 1)


def sign_step(point: Tensor, gradient: Tensor, x: Tensor, step: Amount, eps: Amount) -> Tensor:
    if isinstance(step, Tensor):
        return project_linf(point.addcmul(gradient.sign(), step), x, eps)
    return project_linf(point.add(gradient.sign(), alpha=step), x, eps)


def _length(images: Tensor) -> Tensor:
    return torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True).clamp_min(1e-12)


def project_l2(point: Tensor, x: Tensor, eps: float) -> Tensor:
    delta = point - x
    return x.addcmul(delta, (eps / _length(delta)).clamp_max(1)).clamp_(0, 1)


def l2_step(point: Tensor, gradient: Tensor, x: Tensor, step: float, eps: float) -> Tensor:
    return project_l2(point.addcmul(gradient, step / _length(gradient)), x, eps)


def plane_step(point: Tensor, gradient: Tensor, height: Tensor) -> Tensor:
    """FAB's Linf projection, by sorting the elements in the order that they meet the box."""
    direction = gradient.sign() * -height.sign().view(-1, 1, 1, 1)
    room = torch.where(direction > 0, 1 - point, point)
    limits, order = room.flatten(1).sort()
    weights = gradient.abs().flatten(1).gather(1, order)
    spent, rate = (weights * limits).cumsum(1) - weights * limits, weights.flip(1).cumsum(1).flip(1)
    # The height covered is the least of these lines, so the root is the greatest of theirs.
    reach = ((height.abs()[:, None] - spent) / rate.clamp_min(1e-12)).amax(1)
    return direction * torch.minimum(room, reach.view(-1, 1, 1, 1))


def authors_ratio(z: Tensor, z_ref: Tensor, h: Tensor, h_ref: Tensor, x: Tensor, x_ref: Tensor) -> Tensor:
    """Logits `z`, features `h` and images `x`, each beside its reference."""
    gap = F.mse_loss(z.softmax(1), z_ref.softmax(1)) + F.mse_loss(h.softmax(1), h_ref.softmax(1))
    return gap / (F.mse_loss(x, x_ref) + 0.125)


def paper_ratio(z: Tensor, z_ref: Tensor, h: Tensor, h_ref: Tensor, x: Tensor, x_ref: Tensor) -> Tensor:
    gap = (z - z_ref).square().sum(1) + (h - h_ref).square().sum(1)
    return (gap / (x - x_ref).square().sum((1, 2, 3)).clamp_min(1e-12)).mean()


def gather_batch(images: Tensor, index: Tensor, pad: int, cutout: int) -> Tensor:
    """Crop, flip and Cutout for a whole batch of N x H x W x C bytes, with one indexing of the pixels."""
    _, height, width, _ = images.shape

    def draw(limit: int) -> Tensor:
        return torch.randint(limit, (len(index), 1, 1), device=images.device)

    row = torch.arange(height, device=images.device)[:, None]
    column = torch.arange(width, device=images.device)
    source_row = row + draw(2 * pad + 1) - pad
    source_column = torch.where(draw(2) == 1, width - 1 - column, column) + draw(2 * pad + 1) - pad
    near_row, near_column = source_row.clamp(0, height - 1), source_column.clamp(0, width - 1)
    down, across = row - draw(height) + cutout // 2, column - draw(width) + cutout // 2
    hole = ((down >= 0) & (down < cutout)) & ((across >= 0) & (across < cutout))
    kept = (near_row == source_row) & (near_column == source_column) & ~hole
    pixels = images[index[:, None, None], near_row, near_column]
    return (pixels * (kept / 255)[..., None]).permute(0, 3, 1, 2)


def auto_augment(x: Tensor) -> Tensor:
    """Image by image, since torchvision would give a whole batch the same sub-policy."""
    from torchvision.transforms import v2

    transform = v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10, fill=128)
    return torch.stack([transform(image) for image in (x * 255).round_().byte()]) / 255


def sgd_average(weights: Tensor, gradient: Tensor, velocity: Tensor, average: Tensor, blend: Tensor) -> None:
    # The fused optimiser is the faster one eagerly, but the compiler cannot join it to the average.
    sgd(
        [weights],
        [gradient],
        [velocity],
        foreach=False,
        fused=not torch.compiler.is_compiling(),
        lr=RATE,
        momentum=MOMENTUM,
        weight_decay=WEIGHT_DECAY,
        dampening=0.0,
        nesterov=False,
        maximize=False,
    )
    average.lerp_(weights, blend)
