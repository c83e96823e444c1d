"""Each public kernel beside its stock version, with inputs and the fewest bytes that it must move."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.stock import kernels as stock
from benchmarks.stock import noise
from benchmarks.stock.methods.base import EPS
from fastcore_at import kernels
from fastcore_at.kernels.lipschitz import Form

Shape = tuple[int, int, int, int]
Inputs = tuple[Any, ...]

_L2_EPS = 0.5
_CLASSES, _FEATURES = 10, 512


@dataclass(frozen=True)
class Case:
    """`ours` and `stock` take the same arguments, which `draw` makes afresh at each call."""

    ours: Callable[..., Any]
    stock: Callable[..., Any]
    draw: Callable[[], Inputs]
    bytes: int
    backward: bool = False
    stock_on_host: bool = False
    """Whether the stock version branches on the host, so that it is neither compiled nor captured."""

    def call(self, function: Callable[..., Any], inputs: Inputs) -> Any:
        result = function(*inputs)
        if not self.backward:
            return result
        return result.detach(), *torch.autograd.grad(result, [t for t in inputs if t.requires_grad])


def _images(shape: Shape, device: torch.device) -> Tensor:
    return torch.empty(shape, device=device, memory_format=torch.channels_last).uniform_()


def _near(x: Tensor) -> Tensor:
    return noise.around(x, 2 * EPS)


def _image_bytes(shape: Shape) -> int:
    return 4 * torch.Size(shape).numel()


def _step(shape: Shape, device: torch.device, l2: bool = False, per_sample: bool = False) -> Case:
    def draw() -> Inputs:
        x, eps = _images(shape, device), _L2_EPS if l2 else EPS
        radius = eps * torch.rand(len(x), 1, 1, 1, device=device) if per_sample else eps
        return _near(x), torch.randn_like(x), x, radius / 4, radius

    if l2:
        return Case(kernels.l2_step, stock.l2_step, draw, 4 * _image_bytes(shape))
    return Case(kernels.sign_step, stock.sign_step, draw, 4 * _image_bytes(shape))


def _project(shape: Shape, device: torch.device, l2: bool = False) -> Case:
    def draw() -> Inputs:
        x = _images(shape, device)
        return _near(x), x, _L2_EPS if l2 else EPS

    ours = functools.partial(kernels.project, norm="l2" if l2 else "linf")
    return Case(ours, stock.project_l2 if l2 else stock.project_linf, draw, 3 * _image_bytes(shape))


def _plane(shape: Shape, device: torch.device) -> Case:
    def draw() -> Inputs:
        x = _images(shape, device)
        gradient = torch.randn_like(x)
        return x, gradient, EPS * torch.randn(len(x), device=device) * gradient.abs().sum((1, 2, 3))

    return Case(kernels.plane_step, stock.plane_step, draw, 3 * _image_bytes(shape))


def _start(ours: Callable[..., Tensor], kind: noise.Kind, shape: Shape, device: torch.device) -> Case:
    keyed = functools.partial(ours, key=kernels.make_key(0, device=device))
    theirs = functools.partial(noise.around, kind=kind)
    return Case(keyed, theirs, lambda: (_images(shape, device), EPS), 2 * _image_bytes(shape))


def _lipschitz(form: Form, shape: Shape, device: torch.device) -> Case:
    widths = (_CLASSES, _CLASSES, _FEATURES, _FEATURES)

    def draw() -> Inputs:
        x = _images(shape, device)
        return *(torch.randn(len(x), n, device=device, requires_grad=True) for n in widths), _near(x), x

    # Logits and features are read in each direction, and their gradients written.
    size = 2 * _image_bytes(shape) + 3 * 4 * shape[0] * sum(widths)
    theirs = stock.authors_ratio if form == "authors" else stock.paper_ratio
    return Case(functools.partial(kernels.lipschitz_ratio, form=form), theirs, draw, size, backward=True)


def _gather(shape: Shape, device: torch.device) -> Case:
    batch, channels, height, width = shape
    key = kernels.make_key(0, device=device)

    def draw() -> Inputs:
        images = torch.randint(256, (2 * batch, height, width, channels), dtype=torch.uint8, device=device)
        return images, torch.randperm(2 * batch, device=device)[:batch], 4, 4

    def ours(images: Tensor, index: Tensor, pad: int, cutout: int) -> Tensor:
        return kernels.gather_batch(images, index, key, pad=pad, flip=True, cutout=cutout)

    return Case(ours, stock.gather_batch, draw, _image_bytes(shape) * 5 // 4)


def _auto_augment(shape: Shape, device: torch.device) -> Case:
    ours = functools.partial(kernels.auto_augment, key=kernels.make_key(0, device=device))
    size = 2 * _image_bytes(shape)
    return Case(ours, stock.auto_augment, lambda: (_images(shape, device),), size, stock_on_host=True)


def _sgd(shape: Shape, device: torch.device) -> Case:
    """On as many weights as the batch has values."""
    rates = torch.tensor([stock.RATE, stock.MOMENTUM, stock.WEIGHT_DECAY], device=device)

    def draw() -> Inputs:
        flat = (torch.randn(torch.Size(shape).numel(), device=device) for _ in range(4))
        return *flat, torch.full((), 0.1, device=device)

    def ours(weights: Tensor, gradient: Tensor, velocity: Tensor, average: Tensor, blend: Tensor) -> None:
        kernels.sgd_average(weights, gradient, velocity, rates, average=average, blend=blend)

    return Case(ours, stock.sgd_average, draw, 7 * _image_bytes(shape))


CASES: dict[str, Callable[[Shape, torch.device], Case]] = {
    "sign_step": _step,
    "sign_step-per-sample": functools.partial(_step, per_sample=True),
    "l2_step": functools.partial(_step, l2=True),
    "project-linf": _project,
    "project-l2": functools.partial(_project, l2=True),
    "plane_step": _plane,
    "bernoulli_init": functools.partial(_start, kernels.bernoulli_init, "bernoulli"),
    "uniform_init": functools.partial(_start, kernels.uniform_init, "uniform"),
    "normal_init": functools.partial(_start, kernels.normal_init, "normal"),
    "lipschitz_ratio-authors": functools.partial(_lipschitz, "authors"),
    "lipschitz_ratio-paper": functools.partial(_lipschitz, "paper"),
    "gather_batch": _gather,
    "auto_augment": _auto_augment,
    "sgd_average": _sgd,
}
