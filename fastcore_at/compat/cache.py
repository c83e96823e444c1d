"""Keeps what is costly to build for a model, as long as the model lives and a graph of it would be true."""

import contextlib
import gc
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastcore_at.engine import capture
from fastcore_at.engine.fusion.snapshot import Snapshot, is_intercepted
from fastcore_at.engine.host_state import tf32_switches
from fastcore_at.evaluation.scoring import own_random_numbers
from fastcore_at.kernels.fallback import abandon
from fastcore_at.models import evaluating

T = TypeVar("T")

MOST_ENTRIES = 8
_MOST_COUNTED = 64


class _Shelf:
    """One model's entries. Their graphs share a memory pool, so they are dropped together."""

    def __init__(self, patience: int = 1) -> None:
        self.entries: dict[Hashable, tuple[Any, Snapshot]] = {}
        self.graphs: dict[torch.device, capture.CudaGraphs | None] = {}
        self.patience = patience
        """The calls with a key that earn it an entry."""
        self.calls: Counter[Hashable] = Counter()


_shelves: weakref.WeakKeyDictionary[nn.Module, _Shelf] = weakref.WeakKeyDictionary()


def clear_cache() -> None:
    """Free every graph and its memory."""
    _shelves.clear()


def cached(
    model: nn.Module,
    x: Tensor,
    device: torch.device,
    key: Hashable,
    build: Callable[[nn.Module, capture.CudaGraphs | None], T],
) -> T | None:
    """What `build` made for this key and this state of the model. None if the call should do without.

    An entry may depend on all of the model but its tensors' values. `x` is a batch that it takes.
    """
    if (tensors := _tensor_places(model)) is None:
        return None
    key = key, device, Snapshot(model).key, tensors, tf32_switches()
    shelf = _shelves.get(model) or _shelves.setdefault(model, _Shelf())
    if entry := shelf.entries.get(key):
        return entry[0]
    if len(shelf.calls) >= _MOST_COUNTED:
        shelf.calls.clear()
    shelf.calls[key] += 1
    if shelf.calls[key] < shelf.patience:
        return None
    if len(shelf.entries) >= MOST_ENTRIES:
        # A loop whose shapes never settle must not spend its time on captures.
        shelf = _shelves[model] = _Shelf(4 * shelf.patience)
    if device not in shelf.graphs:
        shelf.graphs[device] = capture.graphs_for(device)
    twin = _twin(model)
    try:
        built = None if _calls_strangers(twin, x[:2].to(device)) else build(twin, shelf.graphs[device])
    except torch.OutOfMemoryError as error:
        abandon("a CUDA graph", error)
        built, shelf = None, _Shelf(4 * shelf.patience)
    if shelf is not _shelves[model]:
        # Graphs and their proofs need more memory than the plain attack, which may yet fit without them.
        _shelves[model] = shelf
        gc.collect()
    # The snapshot keeps alive the objects whose ids are in the key.
    shelf.entries[key] = built, Snapshot(twin)
    return built


@torch.no_grad()
def _calls_strangers(model: nn.Module, sample: Tensor) -> bool:
    """Whether it runs weights that are not its own, as from a plain list. No key would see those change."""
    called: set[nn.Module] = set()
    dtype = next((weight for weight in model.parameters() if weight.is_floating_point()), sample).dtype
    watching = nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module))
    # An error is the attack's to report.
    with watching, own_random_numbers(0, sample.device), evaluating(model), contextlib.suppress(RuntimeError):
        model(sample.to(dtype, copy=True))
    return any(module._parameters or module._buffers for module in called.difference(model.modules()))


def _twin(model: nn.Module) -> nn.Module:
    """The same layers and tensors under another root, which an entry can hold without keeping `model`."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    return twin


def _tensor_places(model: nn.Module) -> Hashable | None:
    """None if the model runs code that a replay would skip, or if evaluation would work on a copy of it."""
    places = []
    for module in model.modules():
        if is_intercepted(module) or isinstance(module, nn.DataParallel | torch.jit.ScriptModule):
            return None
        # A capture's trial passes would leave the other ranks waiting.
        if module.training and isinstance(module, nn.SyncBatchNorm):
            return None
        for weight in module._parameters.values():
            if weight is not None and (weight.is_inference() or weight.itemsize < 4):
                return None
        values: list[Any] = [*module._parameters.values(), *module._buffers.values(), *vars(module).values()]
        for value in values:
            if issubclass(type(value), Tensor):
                places.append((value.data_ptr(), value.stride(), value.dtype))
    return tuple(places)
