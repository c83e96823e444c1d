"""Tries each fast path on this machine, and reports which are live."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import triton

from fastcore_at import kernels
from fastcore_at.engine.fusion import explain
from fastcore_at.engine.step import make_step
from fastcore_at.kernels import fallback
from fastcore_at.kernels.operator import runs_triton
from fastcore_at.models import build_model
from fastcore_at.options import plain_name


@dataclass(frozen=True)
class Finding:
    subject: str
    status: str
    failed: bool = False


def diagnose(device: torch.device, model_name: str = "resnet8", image_size: int = 32) -> Iterator[Finding]:
    model_name = plain_name(model_name)
    yield Finding("versions", f"torch {torch.__version__}, Triton {triton.__version__}")
    cpu = f"CPU, {torch.get_num_threads()} threads"
    yield Finding("device", torch.cuda.get_device_name(device) if device.type == "cuda" else cpu)

    x, y = torch.rand(16, 3, image_size, image_size, device=device), torch.arange(16, device=device) % 10
    path = (
        "Triton, checked against PyTorch"
        if runs_triton(device)
        else "PyTorch reference (Triton needs sm_80+)"
    )
    for name, call in _kernel_calls(x).items():
        yield _attempt(name, lambda call=call: (call(), path)[1])  # type: ignore[misc]

    unfused = explain(build_model(model_name, 10))
    live = "on Triton kernels" if runs_triton(device) else "on a GPU; here it runs on PyTorch's kernels"
    yield Finding(model_name, f"{'partly fused' if unfused else 'every layer is fused'} {live}")
    for layer, reason in unfused:
        yield Finding("  not fused", f"{layer}: {reason}")

    def take_step(method: str) -> str:
        model = build_model(model_name, 10).to(device)
        step = make_step(model, torch.optim.SGD(model.parameters(), 0.1, 0.9), method)
        if not step(x, y)["loss"].isfinite():
            raise fallback.FastPathError("the loss is not finite")
        return f"{step.precision}, {'captured and checked' if step.captured else 'uncaptured'}"

    # cat's sorted attack is cut into several graphs.
    for method in ("law", "pgd", "cat"):
        yield _attempt(f"{method} step", lambda method=method: take_step(method))  # type: ignore[misc]


def _kernel_calls(x: torch.Tensor) -> dict[str, Callable[[], object]]:
    slope, near = torch.randn_like(x), x + torch.randn_like(x) / 100
    rows = [torch.randn(len(x), width, device=x.device, requires_grad=True) for width in (10, 10, 64, 64)]
    pixels = (x * 255).byte().permute(0, 2, 3, 1).contiguous()
    weights, gradient, velocity, average = torch.randn(4, 5000, device=x.device)
    rates, blend = torch.rand(3, device=x.device), torch.rand((), device=x.device)
    index = torch.arange(len(x), device=x.device)
    return {
        "sign_step": lambda: kernels.sign_step(near, slope, x, 0.01, 0.02),
        "l2_step": lambda: kernels.l2_step(near, slope, x, 0.1, 0.5),
        "project": lambda: [kernels.project(near, x, 0.01, norm) for norm in ("linf", "l2")],
        "plane_step": lambda: kernels.plane_step(x, slope, slope[:, 0, 0, 0]),
        "bernoulli_init": lambda: kernels.bernoulli_init(x, 0.02),
        "uniform_init": lambda: kernels.uniform_init(x, 0.02),
        "normal_init": lambda: kernels.normal_init(x, 0.02),
        "lipschitz_ratio": lambda: kernels.lipschitz_ratio(
            rows[0], rows[1], rows[2], rows[3], near, x
        ).backward(),
        "gather_batch": lambda: kernels.gather_batch(pixels, index, pad=4, flip=True, cutout=4),
        "auto_augment": lambda: kernels.auto_augment(x),
        "sgd_average": lambda: kernels.sgd_average(
            weights, gradient, velocity, rates, average=average, blend=blend
        ),
    }


def _attempt(subject: str, action: Callable[[], str]) -> Finding:
    known = set(fallback.abandoned)
    try:
        status = action()
    except fallback.FastPathError as error:
        return Finding(subject, str(error), failed=True)
    reasons = [f"{path}: {why}" for path, why in fallback.abandoned.items() if path not in known]
    return Finding(subject, "; ".join(reasons) or status, failed=bool(reasons))
