"""The contenders of the step benchmark."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

import fastcore_at
from benchmarks.extent import BATCHES_PER_EPOCH, EPOCHS, STEADY_BATCH, STEADY_EPOCH, steady_options
from benchmarks.stock.methods import METHODS
from benchmarks.stock.step import StockStep, Tuning, make_sgd

TakeStep = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Trains on images, labels and their places in the training set, and returns the loss."""

# The baselines do not check their batches, so only one variant pays for that wait on the device.
_OURS: dict[str, dict[str, Any]] = {
    "ours": {},
    "ours-checked": {"check_inputs": True},
    "ours-fp8": {"fp8": True},
    "ours-unfused": {"fuse": False},
}
NAMES = (*_OURS, "plain", "bf16", "tuned")
COMPILE_MODES = ("default", "max-autotune-no-cudagraphs")
BF16 = Tuning(half=True, channels_last=True, fused_sgd=True, graph=True)


@dataclass(frozen=True)
class Variant:
    name: str
    baseline: bool
    build: Callable[[str, nn.Module, Tensor, int], TakeStep]
    """Takes the method's name, the model, an example batch and the number of samples."""


def fast_dtype(device: torch.device) -> torch.dtype:
    """A CPU with no bf16 instructions is fastest in fp32."""
    return torch.bfloat16 if device.type == "cuda" or torch.cpu._is_avx512_bf16_supported() else torch.float32


def choose_variants(names: Sequence[str], modes: Sequence[str], device: torch.device) -> list[Variant]:
    """`tuned` stands for one variant a compile mode."""
    variants = []
    for name in names:
        if name in _OURS:
            variants.append(Variant(name, False, functools.partial(_ours, **_OURS[name])))
        elif name != "tuned":
            variants.append(_stock(name, BF16 if name == "bf16" else Tuning()))
        else:
            for mode in modes:
                compiler = functools.partial(torch.compile, mode=mode, fullgraph=True, dynamic=False)
                tuning = replace(BF16, half=fast_dtype(device) == torch.bfloat16, compiler=compiler)
                variants.append(_stock(name if mode == "default" else f"{name}-max-autotune", tuning))
    return variants


def _stock(name: str, tuning: Tuning) -> Variant:
    def build(method: str, model: nn.Module, example: Tensor, samples: int) -> TakeStep:
        step = StockStep(method, model, example, samples, tuning)
        step.begin_epoch(STEADY_EPOCH, EPOCHS)
        return step

    return Variant(name, True, build)


def _ours(
    method: str, model: nn.Module, example: Tensor, samples: int, check_inputs: bool = False, **options: Any
) -> TakeStep:
    model.to(memory_format=torch.channels_last)
    options |= {"samples": samples, "batches_per_epoch": BATCHES_PER_EPOCH, "epochs": EPOCHS}
    options |= steady_options(method)
    step = fastcore_at.make_step(model, make_sgd(model), method, check_inputs=check_inputs, **options)
    # As if resumed, since the first epoch runs the methods' resets.
    state = step.state_dict()
    state["key"][1] = STEADY_BATCH * step.method.updates_per_batch()
    step.load_state_dict(state)
    indexed = METHODS[method].indexed
    return lambda x, y, index: step(x, y, index if indexed else None)["loss"]
