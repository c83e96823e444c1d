import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fastcore_at.engine.fusion import accelerate, forced


class Calls(TorchDispatchMode):
    """The operators called in the block, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func.overloadpacket.__name__, args))
        return func(*args, **(kwargs or {}))

    def of(self, *names):
        return [args for name, args in self.calls if name in names]

    def fused(self):
        return len(self.of("convolve", "convolve_and_measure", "normalize"))


def unsettled(model):
    """float64, with batch-norms unlike their defaults, which would hide mistakes."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                if tensor is not None:
                    tensor.data.add_(torch.rand_like(tensor) * 0.4 - 0.2)
    return model.double()


def images(*shape):
    return torch.rand(shape or (4, 3, 9, 11), dtype=torch.float64)


def cross_entropy(logits):
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device) % logits.shape[1])


def assert_same(ours, theirs, tolerance=1e-9):
    for position, (first, second) in enumerate(zip(ours, theirs, strict=True)):
        assert (first is None) == (second is None), position
        if first is not None:
            assert (first.shape, first.dtype) == (second.shape, second.dtype), position
            error, size = (first.double() - second.double()).norm(), second.double().norm()
            # The floor is for gradients that are zero but for rounding.
            assert error <= tolerance * (size + 1e-3), f"result {position} errs by {error / size:.2g}"


def one_pass(model, x):
    """The output, every gradient, and the buffers."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.clone().requires_grad_()
    out = model(x)
    (out * torch.randn(out.shape, dtype=out.dtype)).sum().backward()
    return [out, x.grad, *(p.grad for p in model.parameters()), *(b.clone() for b in model.buffers())]


def check_accelerated(model, x, run=one_pass, fast=None, tolerance=1e-9):
    """Returns how many fused operators ran."""
    expected = run(copy.deepcopy(model), x)
    with forced(), Calls() as calls:
        results = run(fast or accelerate(model), x)
    assert_same(results, expected, tolerance)
    return calls.fused()
