"""The choice of device and precision, and loss scaling for fp16."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from fastcore_at.errors import InputError
from fastcore_at.kernels.proof import cudnn_switch, without_autocast
from fastcore_at.options import check_device_name

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    check_device_name(str(name))
    kind, _, index = str(name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {name}: PyTorch sees {torch.cuda.device_count()} CUDA devices.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def choose_precision(name: str, device: torch.device) -> str:
    """Resolve "auto": bf16 where the device has instructions for it, else fp32."""
    if name in DTYPES:
        return name
    if name != "auto":
        raise InputError(f"Unknown precision {name!r}. Use auto, fp32, bf16 or fp16.")
    if device.type == "cuda":
        fast = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        fast = torch.cpu._is_avx512_bf16_supported()
    return "bf16" if fast else "fp32"


def step_precision(name: str, device: torch.device, weights: torch.dtype) -> tuple[str, torch.dtype]:
    """Its name, and the type of the convolutions. A float64 model stays float64."""
    if weights == torch.float64:
        return "fp64", weights
    return (chosen := choose_precision(name, device)), DTYPES[chosen]


@contextlib.contextmanager
def step_settings() -> Iterator[None]:
    """The same step in any grad mode or autocast of the caller's, on tuned, repeatable cuDNN kernels."""
    with (
        cudnn_switch("benchmark", True),
        cudnn_switch("deterministic", True),
        torch.enable_grad(),
        without_autocast(),
    ):
        yield


class LossScale:
    """Dynamic loss scaling, on the device: halve at an overflow, double after a long calm."""

    CALM_STEPS = 2000

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), 2.0**16, device=device)
        self.calm = torch.zeros((), dtype=torch.int64, device=device)

    def update(self, finite: Tensor) -> None:
        self.calm.add_(1).mul_(finite)
        grow = self.calm >= self.CALM_STEPS
        self.value.mul_(torch.where(finite, 1.0 + grow, 0.5)).clamp_(1.0, 2.0**24)
        self.calm.mul_(~grow)
