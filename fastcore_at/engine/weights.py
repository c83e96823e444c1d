"""A model's weights as views of one flat buffer, so that one kernel can update them all."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from fastcore_at.errors import InputError

# Elements. Keeps every view as aligned as a tensor of its own would be.
ALIGNMENT = 128


def float_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, then the running statistics and other saved buffers that an average must cover."""
    saved = (
        (f"{prefix}.{name}".lstrip("."), buffer)
        for prefix, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    )
    tensors = (*model.named_parameters(), *saved)
    return dict(
        {id(tensor): (name, tensor) for name, tensor in tensors if tensor.is_floating_point()}.values()
    )


def home_of(tensors: Iterable[Tensor]) -> tuple[torch.device, torch.dtype]:
    """The one device and type that the weights share."""
    homes = {(tensor.device, tensor.dtype) for tensor in tensors}
    if len(homes) != 1 or next(iter(homes))[1] not in (torch.float32, torch.float64):
        found = ", ".join(sorted(f"{dtype} on {device}" for device, dtype in homes)) or "none"
        raise InputError(
            f"The model's weights must all be float32, or all float64, on one device. Found: {found}. "
            "For 16-bit training, keep them float32 and set precision."
        )
    return homes.pop()


@contextlib.contextmanager
def restoring(tensors: Iterable[Tensor]) -> Iterator[None]:
    """After the block, `tensors` have the values that they had before it. One launch a type, each way."""
    groups: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        # Through .data, since autograd would take the restoring for a change to what an earlier pass saved.
        groups[tensor.dtype].append(tensor.data)
    pairs = [(group, [torch.empty_like(tensor) for tensor in group]) for group in groups.values()]
    for group, copies in pairs:
        torch._foreach_copy_(copies, group)
    try:
        yield
    finally:
        for group, copies in pairs:
            torch._foreach_copy_(group, copies)


class Layout:
    """Where each named tensor lies in a flat buffer. Each keeps its shape and memory format."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.device, self.dtype = home_of(tensors.values())
        self.spans: dict[str, slice] = {}
        self.size = 0
        self._geometry = {}
        for name, tensor in tensors.items():
            self._geometry[name] = tensor.shape, torch.empty_like(tensor, device="meta").stride()
            end = self.size + -(-tensor.numel() // ALIGNMENT) * ALIGNMENT
            self.spans[name], self.size = slice(self.size, end), end

    def fits(self, tensors: dict[str, Tensor]) -> bool:
        shapes = [(name, shape) for name, (shape, _) in self._geometry.items()]
        return shapes == [(name, tensor.shape) for name, tensor in tensors.items()]

    def zeros(self) -> "Flat":
        values = torch.zeros(self.size, device=self.device, dtype=self.dtype)
        views = {
            name: values.as_strided(*self._geometry[name], span.start) for name, span in self.spans.items()
        }
        return Flat(values, views)


class Flat:
    def __init__(self, values: Tensor, views: dict[str, Tensor]) -> None:
        self.values, self.views = values, views

    def adopt(self, name: str, tensor: Tensor) -> None:
        """Move `tensor`'s values into the buffer, if they are not there. It stays the same object."""
        view = self.views[name]
        if tensor.data_ptr() != view.data_ptr():
            view.copy_(tensor.detach())
            tensor.data = view

    def stretch(self, first: str, last: str) -> Tensor:
        """The flat values from one tensor's start to another's end."""
        end = self.views[last].storage_offset() + self.views[last].numel()
        return self.values[self.views[first].storage_offset() : end]

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Copy in many tensors with few launches."""
        # One tensor of another layout would send the whole list down the slow path.
        alike = [name for name, tensor in tensors.items() if tensor.stride() == self.views[name].stride()]
        if alike:
            torch._foreach_copy_([self.views[name] for name in alike], [tensors[name] for name in alike])
        for name in sorted(tensors.keys() - alike):
            self.views[name].copy_(tensors[name])
