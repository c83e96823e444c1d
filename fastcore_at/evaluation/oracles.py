"""The views of a model that the attacks search on, and how many samples each takes at once."""

import math
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastcore_at.attacks.oracle import OfLogits, Oracle
from fastcore_at.engine.fusion import Fuser
from fastcore_at.engine.network import ModelNetwork
from fastcore_at.engine.precision import choose_precision
from fastcore_at.errors import is_out_of_memory
from fastcore_at.evaluation.folding import FoldedModel, fold
from fastcore_at.evaluation.judge import Judge
from fastcore_at.evaluation.protocol import Precision

_CIFAR_VALUES = 3 * 32 * 32
# At that size: what a CPU takes without faulting in fresh pages at each pass, and what fills a GPU.
_CPU_SLOTS, _GPU_SLOTS = 48, 1024
_FEWEST_GPU_SLOTS = 64


class Surrogate(Oracle):
    """A faster view of the model, whose margins are not quite the model's."""

    tolerance: float
    """How far a margin may be off, as a share of the logits' spread."""
    closest = 0.0
    """A sample whose margin ends below this share is attacked again, on the plain model."""

    def _allow_for(self, dtype: torch.dtype) -> None:
        # Networks err by a rounding or two.
        self.tolerance = 16 * torch.finfo(dtype).eps
        self.faintest = 8 * torch.finfo(dtype).smallest_normal
        # 99% of bf16 margins are within that of the plain model's, so it is what the search cannot resolve.
        self.closest = torch.finfo(dtype).eps if dtype == torch.bfloat16 else 0.0

    def refresh(self) -> None:
        """Call after the model's weights have changed."""


class Folded(Surrogate):
    tolerance = 1e-3

    def __init__(self, model: FoldedModel) -> None:
        super().__init__(model)
        self._folded = model
        if model.is_narrow:
            self._allow_for(torch.bfloat16)

    def refresh(self) -> None:
        self._folded.refold()


class Narrow(Surrogate):
    """The model in 16 bits, on the fused eval-mode program if it has one. That program's head is fp32."""

    # Gradients lie within a few binades of 1e-3, so this puts them in the middle of fp16's range.
    gain = 2.0**8

    def __init__(self, network: ModelNetwork, dtype: torch.dtype) -> None:
        super().__init__(lambda point: network.constant(point, mode="eval").logits)
        self._network = network
        self._allow_for(dtype)

    def stretch(self) -> AbstractContextManager[None]:
        return self._network.step()

    def _gradient(self, total: OfLogits, point: Tensor) -> Tensor:
        return self._network.gradient(lambda output: total(output.logits), point, mode="eval")[0]


class Gradientless(Oracle):
    """For a model that has no gradient. The attacks still try their starts, and Square needs none."""

    def _gradient(self, total: OfLogits, point: Tensor) -> Tensor:
        total(self.logits(point))
        return torch.zeros_like(point)


class Backward(NamedTuple):
    fault: str
    """Why the model has no gradient in its input, or nothing if it has."""
    kept_bytes: int
    """What the plain model keeps of one sample for its backward pass."""


def try_backward(judge: Judge) -> Backward:
    images = judge.images(np.arange(2) % len(judge.x)).requires_grad_()
    weights = {tensor.untyped_storage().data_ptr() for tensor in judge.model.parameters()}
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and (address := tensor.untyped_storage().data_ptr()) not in weights:
            kept[address] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            total = judge.forward(images).sum()
        torch.autograd.grad(total, images)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return Backward(str(error).strip().split("\n")[0].split(". ")[0] or type(error).__name__, 0)
    return Backward("", sum(kept.values()) // len(images))


def has_wide_head(model: nn.Module, images: Tensor) -> bool:
    """Whether a search in fp16 would run fused, and end in fp32. 16-bit logits are too coarse to climb."""
    program = Fuser(model).program(images, torch.float16)
    return program is not None and program.head is not None


def surrogate(judge: Judge, dtype: torch.dtype, fuse: bool) -> Surrogate | None:
    """What to search on in `dtype`, or None for the plain model."""
    folds = fuse and judge.device.type == "cpu" and dtype != torch.float16
    if folds and (folded := fold(judge.model, judge.layout, narrow=dtype == torch.bfloat16)):
        return Folded(folded)
    return Narrow(ModelNetwork(judge.model, dtype, fuse=fuse), dtype) if dtype.itemsize < 4 else None


def best_precision(judge: Judge) -> Precision:
    """The fastest one for the search in which the logits stay fp32."""
    if has_wide_head(judge.model, judge.images(np.arange(1))):
        return "fp16"
    has_bf16 = judge.device.type == "cpu" and choose_precision("auto", judge.device) == "bf16"
    return "bf16" if has_bf16 and fold(judge.model, judge.layout, narrow=True) else "fp32"


def default_slots(judge: Judge, sample_bytes: int) -> int:
    """`sample_bytes` is the memory that a slot's passes need."""
    values = judge.shape.numel()
    if judge.device.type != "cuda":
        return min(max(_CPU_SLOTS * _CIFAR_VALUES // values, 16), 4096)
    # Networks for larger images stride sooner, so their work grows more slowly than the pixels.
    filling = _GPU_SLOTS * min(_CIFAR_VALUES / values, 1) ** 0.5
    free = torch.cuda.mem_get_info(judge.device)[0]
    free += torch.cuda.memory_reserved(judge.device) - torch.cuda.memory_allocated(judge.device)
    # Each attack's state is a dozen images or so, and four attacks may hold theirs.
    fitting = free / (sample_bytes + 48 * values * judge.dtype.itemsize)
    useful = max(2 * len(judge.x) - 1, _FEWEST_GPU_SLOTS)
    return 2 ** int(math.log2(max(min(filling, fitting, useful), 1)))
