"""Square Attack (Andriushchenko et al., 2020): a random search over windows, which needs no gradient."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastcore_at.attacks.draws import signs, uniform
from fastcore_at.attacks.oracle import Oracle, lengths
from fastcore_at.attacks.search import Attack, Slots, choose, choose_points
from fastcore_at.kernels.layout import per_sample
from fastcore_at.kernels.perturb import Norm

_FIRST_SHARE = 0.8
# The window's share of the image halves after each of these queries.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
# A query's draws have their place in the stream after those of the start.
_FIRST_QUERY_DRAW = 2**40
_TINY = 1e-12


@dataclass
class SquareSlots(Slots):
    keys: Tensor
    best: Tensor
    best_margin: Tensor


@dataclass(frozen=True)
class Square(Attack[SquareSlots]):
    steps: int = 5000

    def start(self, x: Tensor, keys: Tensor) -> Tensor:
        planes = _planes(x)
        count, channels, _, width = planes.shape
        if self.threat.norm == "linf":
            stripes = signs(uniform(keys, channels * width, x.dtype)).view(count, channels, 1, width)
            return (planes + self.threat.eps * stripes).reshape(x.shape)
        return self._at_eps(planes, _tiled_bumps(planes, keys)).reshape(x.shape)

    def _extended(self, common: Slots, keys: Tensor) -> SquareSlots:
        own = {"keys": keys.clone(), "best": common.point.clone(), "best_margin": common.lowest.clone()}
        return SquareSlots(**vars(common), **own)

    def _iterate(self, slots: SquareSlots, oracle: Oracle) -> None:
        margin = self._observe(slots, oracle.logits(slots.point))
        better = margin < slots.best_margin
        choose_points(better, slots.point, slots.best)
        choose(better, margin, slots.best_margin)

        x, best = _planes(slots.x), _planes(slots.best)
        _, channels, height, width = x.shape
        query = slots.step.clamp_max(self.steps)
        sides, phases = _schedule(self.steps, height, width, self.threat.norm, x.device)
        count = channels + (2 if self.threat.norm == "linf" else 5)
        draws = uniform(slots.keys, count, x.dtype, _FIRST_QUERY_DRAW + query * count)
        directions, draws, side = signs(draws[:, :channels, None, None]), draws[:, channels:], sides[query]
        window = _Window(draws[:, :2], side, height, width)
        if self.threat.norm == "linf":
            push = torch.mul(directions, window.mask, out=torch.empty_like(x))
            candidate = self.threat.step(best, push, x, 2 * self.threat.eps)
        else:
            bump = window.cut(
                _bumps(height, width, x.dtype, x.device), 2 * phases[query] + (draws[:, 4] > 0.5)
            )
            donor = _Window(draws[:, 2:4], side, height, width)
            candidate = self._move_mass(x, best - x, window.mask, donor.mask, bump * directions)
        _planes(slots.point).copy_(candidate)

    def _move_mass(self, x: Tensor, delta: Tensor, window: Tensor, donor: Tensor, bump: Tensor) -> Tensor:
        """Each channel of `window` is redrawn with the mass of both windows, and a share of the unused."""
        either, held = window | donor, delta * window
        unused = (self.threat.eps**2 - lengths(delta, "l2").square()).clamp_min(0) / x.shape[1]
        mass = (per_sample(unused, x) + _channel_lengths(delta * either).square()).sqrt()
        redrawn = held.div_(_channel_lengths(held) + _TINY).add_(bump)
        redrawn *= mass / (_channel_lengths(redrawn) + _TINY)
        return self._at_eps(x, redrawn.add_(delta.masked_fill_(either, 0)))

    def _at_eps(self, x: Tensor, delta: Tensor) -> Tensor:
        stretch = self.threat.eps / (lengths(delta, "l2") + _TINY)
        return x.addcmul(delta, per_sample(stretch, x)).clamp_(0, 1)


class _Window:
    """A square for each sample, placed by two uniform draws."""

    def __init__(self, draws: Tensor, side: Tensor, height: int, width: int) -> None:
        def offsets(draw: Tensor, size: int) -> Tensor:
            return torch.arange(size, device=side.device) - (draw * (size - side)).long()[:, None]

        self._rows, self._columns = offsets(draws[:, 0], height), offsets(draws[:, 1], width)
        rows, columns = ((at >= 0) & (at < side[:, None]) for at in (self._rows, self._columns))
        self.mask = rows[:, None, :, None] & columns[:, None, None, :]

    def cut(self, patterns: Tensor, which: Tensor) -> Tensor:
        """Each sample's pattern inside its window, and 0 outside."""
        rows, columns = (at.clamp(0, patterns.shape[1] - 1) for at in (self._rows, self._columns))
        return patterns[which[:, None, None], rows[:, :, None], columns[:, None, :]][:, None] * self.mask


def _planes(images: Tensor) -> Tensor:
    """A view with channels, height and width, for inputs with fewer axes or more."""
    if images.ndim == 4:
        return images
    height, width = (1, *images.shape[1:])[-2:]
    return images.view(len(images), -1, height, width)


def _channel_lengths(images: Tensor) -> Tensor:
    return torch.linalg.vector_norm(images, dim=(2, 3), keepdim=True)


def _sides(height: int, width: int, norm: Norm) -> list[int]:
    """The window's side after each number of halvings."""
    sides = (round(math.sqrt(_FIRST_SHARE / 2**n * height * width)) for n in range(len(_HALVINGS) + 1))
    return [min(max(side, 1) if norm == "linf" else max(side, 3) | 1, height, width) for side in sides]


@functools.cache
def _schedule(steps: int, height: int, width: int, norm: Norm, device: torch.device) -> tuple[Tensor, Tensor]:
    """By query, the side and the number of halvings. Never freed, since graphs read them."""
    phases = torch.bucketize(torch.arange(steps + 1, device="cpu"), torch.tensor(_HALVINGS, device="cpu"))
    return torch.tensor(_sides(height, width, norm), device="cpu")[phases].to(device), phases.to(device)


def _peak(rows: int, columns: int) -> Tensor:
    """Of length 1, and falling away from the centre ring by ring."""
    down, across = ((torch.arange(size, device="cpu") - size // 2).abs() for size in (rows, columns))
    rings = torch.arange(1, max(rows, columns) // 2 + 2, dtype=torch.float64, device="cpu")
    peak = (rings**-2).flip(0).cumsum(0).flip(0)[torch.maximum(down[:, None], across)]
    return peak / peak.norm()


def _bump(side: int) -> Tensor:
    """A peak above a trough, upright and transposed."""
    bump = torch.cat((_peak(side // 2, side), -_peak(side - side // 2, side)))
    return torch.stack((bump, bump.T)) / bump.norm()


@functools.cache
def _bumps(height: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Both bumps of each side, padded to the largest. Never freed, since graphs read it."""
    sides = _sides(height, width, "l2")
    padded = [torch.nn.functional.pad(_bump(side), (0, sides[0] - side) * 2) for side in sides]
    return torch.cat(padded).to(device, dtype)


def _tiled_bumps(x: Tensor, keys: Tensor) -> Tensor:
    """A centred grid of bumps, five to the shorter edge, each with a random turn and random signs."""
    count, channels, height, width = x.shape
    side = max(min(height, width) // 5, 1)
    down, across = height // side, width // side
    draws = uniform(keys, (channels + 1) * down * across, x.dtype).view(count, channels + 1, down, across)
    tiles = _bump(side).to(x)[(draws[:, :1] > 0.5).long()] * signs(draws[:, 1:, :, :, None, None])
    grid = tiles.transpose(3, 4).reshape(count, channels, down * side, across * side)
    top, left, delta = height % side // 2, width % side // 2, torch.zeros_like(x)
    delta[:, :, top : top + down * side, left : left + across * side] = grid
    return delta
