import pytest
import torch

from fastcore_at.kernels import plane_step


def by_bisection(point, gradient, height, norm):
    direction = -(gradient * height[:, None]).sign()
    room, pace = torch.where(direction > 0, 1 - point, point), gradient.abs() if norm == "l2" else 1
    low, high = (torch.full_like(height, power)[:, None] for power in (-60, 60))
    for _ in range(80):
        middle = (low + high) / 2
        move = direction * room.minimum(pace * 10**middle)
        short = (move * gradient).sum(1, keepdim=True).abs() < height.abs()[:, None]
        low, high = torch.where(short, middle, low), torch.where(short, high, middle)
    return move


def hard_case(dtype, device="cpu"):
    """Slopes over many binades, and planes from close by to out of reach."""
    point = (torch.rand(12, 1500, dtype=torch.float64) * 1.4 - 0.2).clamp(0, 1)
    gradient = torch.randn_like(point) * (torch.randn_like(point) * 2).exp() * (torch.rand_like(point) > 0.1)
    reachable = (gradient.abs() * torch.where(gradient < 0, 1 - point, point)).sum(1)
    height = reachable * torch.tensor([0, 1e-6, 0.01, 0.3, -0.3, 0.6, -0.6, 0.9, 0.99, 0.9999, 1.1, -9])
    return [tensor.to(device, dtype) for tensor in (point, gradient, height)]


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_move_is_the_shortest_onto_the_plane(norm):
    case = hard_case(torch.float64)
    torch.testing.assert_close(plane_step(*case, norm), by_bisection(*case, norm), rtol=0, atol=1e-9)


@pytest.mark.triton
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_kernel_lands_on_the_plane_and_passes_over_what_is_not_finite(norm, device):
    point, gradient, height = hard_case(torch.float32, device)
    expected = by_bisection(point.double(), gradient.double(), height.double(), norm)
    move = plane_step(point, gradient.masked_fill(gradient == 0, torch.nan), height, norm)
    torch.testing.assert_close(
        *((each * gradient).sum(1).float() for each in (move, expected)), rtol=1e-4, atol=0
    )
    torch.testing.assert_close(move[:8], expected[:8].float(), rtol=0, atol=1e-4)
    assert not plane_step(point, gradient * 0, height, norm).any()
    assert not plane_step(point, gradient, height * torch.inf, norm).any()
