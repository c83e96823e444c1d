"""One call of each kernel variant, at any size and on any device."""

import torch

from fastcore_at import kernels
from fastcore_at.kernels.gather import gather_crops


def _images(shape, device):
    x = (torch.rand(shape, device=device) * 1.2 - 0.1).clamp(0, 1)
    return x.contiguous(memory_format=torch.channels_last)


def _step(function, scale, per_sample=False, dtype=torch.float32, **options):
    def call(shape, device):
        x, gradient = _images(shape, device), torch.randn(shape, device=device).to(dtype)
        eps = torch.rand(len(x), device=device) * scale if per_sample else scale
        return function(
            x + torch.randn_like(x) * 0.02, gradient * (gradient > -1), x, eps / 2, eps, **options
        )

    return call


def _project(norm, eps):
    def call(shape, device):
        x = _images(shape, device)
        return kernels.project(x + torch.randn_like(x) * 0.05, x, eps, norm)

    return call


def _plane(norm):
    def call(shape, device):
        x, gradient = _images(shape, device), torch.randn(shape, device=device)
        gradient = gradient * (gradient > -1) * 1e-20
        # From a move that meets no face of the box to one that cannot reach the plane.
        shares = torch.arange(len(x), device=device) % 5 * 0.08 - 0.15
        return kernels.plane_step(x, gradient, gradient.abs().sum((1, 2, 3)) * shares**3 * 200, norm)

    return call


def _start(function, **options):
    def call(shape, device):
        return function(_images(shape, device), 0.1, kernels.make_key(2**40 + 3, 7, device), 5, **options)

    return call


def _lipschitz(form, dtype=torch.float32, classes=10, width=512):
    def call(shape, device):
        sizes = classes, classes, width, width
        rows = [torch.randn(shape[0], size, device=device).to(dtype).requires_grad_() for size in sizes]
        x = _images(shape, device)
        ratio = kernels.lipschitz_ratio(*rows, x + torch.randn_like(x) * 0.03, x, form)
        return ratio, *torch.autograd.grad(3 * ratio, rows)

    return call


def _gather(dtype, pad=0, flip=False, cutout=0, fill=0.0):
    def call(shape, device):
        batch, channels, height, width = shape
        images = torch.rand(11, height, width, channels, device=device)
        images = (images * 256).byte() if dtype == torch.uint8 else images
        index = torch.randint(-1, 12, (batch,), device=device)
        return gather_crops(images, index, kernels.make_key(1, 2, device), 3, pad, flip, cutout, fill)

    return call


def _sgd(steps=True, scale=None, blend=None, nesterov=False):
    def call(shape, device):
        weights, gradient, velocity, average = (torch.randn(shape, device=device).flatten() for _ in range(4))
        stepping = (gradient, velocity, torch.rand(3, device=device)) if steps else ()
        options = {} if scale is None else {"gradient_scale": weights.new_full((), scale)}
        options |= {} if blend is None else {"average": average, "blend": weights.new_full((), blend)}
        kernels.sgd_average(weights, *stepping, nesterov=nesterov, **options)
        return weights, velocity, average

    return call


CASES = {
    "sign": _step(kernels.sign_step, 0.03),
    "sign-per-sample-half-unboxed": _step(kernels.sign_step, 0.03, True, torch.float16, box=False),
    "l2": _step(kernels.l2_step, 0.5),
    "l2-per-sample": _step(kernels.l2_step, 2.0, True),
    "project-linf": _project("linf", 0.03),
    "project-l2": _project("l2", 0.5),
    "plane-linf": _plane("linf"),
    "plane-l2": _plane("l2"),
    "bernoulli": _start(kernels.bernoulli_init),
    "uniform": _start(kernels.uniform_init),
    "normal-unboxed": _start(kernels.normal_init, box=False),
    "lipschitz-authors": _lipschitz("authors"),
    "lipschitz-paper": _lipschitz("paper", classes=3, width=37),
    "lipschitz-wide-half": _lipschitz("paper", torch.float16, classes=1000, width=8192),
    "gather": _gather(torch.uint8, pad=4, flip=True, cutout=4),
    "gather-float-odd-hole": _gather(torch.float32, pad=1, cutout=3, fill=0.5),
    "sgd": _sgd(),
    "sgd-average": _sgd(blend=0.3),
    "sgd-scaled-nesterov-shut": _sgd(scale=0.25, blend=0.0, nesterov=True),
    "sgd-skipped": _sgd(scale=0.0, blend=0.5),
    "average-only": _sgd(steps=False, blend=0.3),
}
