"""The plain model in full precision, which has the last word on every sample."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from fastcore_at.engine.fusion import plain
from fastcore_at.engine.fusion.snapshot import is_intercepted
from fastcore_at.engine.inputs import check_values
from fastcore_at.engine.layout import probe
from fastcore_at.engine.weights import float_tensors
from fastcore_at.errors import InputError
from fastcore_at.kernels.proof import cudnn_switch, full_precision
from fastcore_at.models import evaluating, logits_of

SMALLEST_BATCH = 2
"""A model that calls squeeze() loses the axis of a batch of one."""
# cuDNN plans anew for each batch size, so a GPU gets only the powers of two from here on.
_SMALLEST_GPU_BATCH = 16


@runtime_checkable
class Images(Protocol):
    """Stands for a tensor of images in [0, 1] that is too large to hold."""

    device: torch.device

    def __len__(self) -> int: ...

    def __getitem__(self, index: Tensor) -> Tensor: ...

    def fingerprint(self) -> str: ...


class _OnCopy(nn.Module):
    """For a model that changes its input in place, as some do to normalise it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images.clone())


def unwrapped(model: nn.Module, gather: bool = True) -> nn.Module:
    """Without the wrappers that add nothing to an attack. Unless `gather`, one over several GPUs stays."""
    model = plain(model)
    if "_orig_mod" in model._modules:
        return unwrapped(model.get_submodule("_orig_mod"), gather)
    # A subclass may have a forward of its own.
    forward = getattr(type(model), "forward", None)
    is_spread = not gather and isinstance(model, DataParallel) and len(model.device_ids) > 1
    if forward not in (DataParallel.forward, DistributedDataParallel.forward) or is_spread:
        return model
    return model if is_intercepted(model) else unwrapped(model.get_submodule("module"), gather)


def device_of(model: nn.Module, x: Tensor | Images) -> torch.device:
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return x.device if first is None else first.device


class Judge:
    """A model and the samples to score it on. These stay where they are, and come over batch by batch."""

    def __init__(self, model: nn.Module, x: Tensor | Images, y: Tensor) -> None:
        model, ends = unwrapped(model), x[torch.tensor([0, len(x) - 1], device=x.device)]
        self.shape = ends.shape[1:]
        tensors = list(float_tensors(model).values())
        self.device = device_of(model, x)
        self._is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
        self.dtype = torch.promote_types((tensors[0] if tensors else ends).dtype, torch.float32)
        with torch.inference_mode(False):
            # Autograd cannot go through tensors that were made in inference mode.
            if any(t.is_inference() for t in tensors) or any(t.itemsize < 4 for t in model.parameters()):
                model = copy.deepcopy(model).to(self.dtype)
            self.model, self.x, self.labels = model, x, y.to("cpu", torch.int64, copy=True)
        with self.sitting():
            self.layout, self.classes = probe(model, sample := ends.to(self.device, self.dtype))
            sample = sample.contiguous(memory_format=self.layout)
            model(given := sample.clone())
            is_changed = given._version > 0 or not torch.equal(given, sample)
            # The attacks keep their iterates in the very tensors that the model is given.
            self.model = _OnCopy(model) if is_changed else model
        if self.classes < 2:
            raise InputError(
                "The model has one output. Give it a logit for each class, such as (0, z) for z."
            )
        check_values(x if isinstance(x, Tensor) else ends, self.labels, self.classes)

    @contextlib.contextmanager
    def sitting(self) -> Iterator[None]:
        """Eval mode and true fp32, whatever the caller has entered. All else here is called inside it."""
        with torch.inference_mode(False), torch.no_grad(), full_precision(), evaluating(self.model):
            yield

    def take(self, x: Tensor, y: Tensor) -> None:
        """Turn to other samples of the same shape."""
        self.x, self.labels = x, y.to("cpu", torch.int64, copy=True)
        check_values(x, self.labels, self.classes)

    def images(self, index: np.ndarray) -> Tensor:
        chosen = self.x[torch.from_numpy(index).to(self.x.device)].to(self.device)
        return torch.empty_like(chosen, dtype=self.dtype, memory_format=self.layout).copy_(chosen)

    def forward(self, images: Tensor) -> Tensor:
        # cuDNN's recurrent layers have no backward pass in eval mode.
        with cudnn_switch("enabled", False) if self._is_recurrent else contextlib.nullcontext():
            return logits_of(self.model(images)).to(self.dtype)

    def logits(self, images: Tensor, batch_size: int) -> Tensor:
        """On the CPU. A GPU is not waited for until all batches are queued."""
        with cudnn_switch("benchmark", False):
            parts = [self._padded(part, batch_size) for part in images.split(batch_size)]
        return torch.cat(parts).cpu()

    def _padded(self, images: Tensor, most: int) -> Tensor:
        count = size = len(images)
        if images.is_cuda:
            size = min(max(1 << (count - 1).bit_length(), _SMALLEST_GPU_BATCH), most)
        if (size := max(size, SMALLEST_BATCH)) > count:
            images = images[torch.arange(size, device=self.device) % count]
        # Without TF32, cuDNN is at its fastest on contiguous images.
        return self.forward(images.contiguous() if images.is_cuda else images)[:count]
