"""A stand-in for CUDA graphs, on any device.

Like a real graph it keeps each operator's scalar arguments and its tensors' memory, and replays those without
running any Python of the step.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
READS_BACK = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class NoSyncs(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        masked = func.overloadpacket is aten.index and any(t.dtype == torch.bool for t in tensors_in(args[1]))
        if func.overloadpacket in READS_BACK or masked:
            raise RuntimeError(f"{func} reads a value back to the host")
        if func.overloadpacket is aten.lift_fresh:
            raise RuntimeError("a tensor is copied from the host")
        return func(*args, **(kwargs or {}))


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func.namespace != "profiler":
            self.calls.append(
                (func, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result)))
            )
        return result

    def replay(self):
        with torch.no_grad():
            for func, args, kwargs, result in self.calls:
                again = func(*args, **kwargs)
                if func.namespace == "c10d":
                    again[-1].wait()
                for kept, fresh in zip(tensors_in(result), tensors_in(again), strict=True):
                    if kept.data_ptr() != fresh.data_ptr():
                        kept.copy_(fresh)


class TapeGraphs:
    """Has the interface of CudaGraphs."""

    warming = staticmethod(contextlib.nullcontext)
    forbidding_syncs = NoSyncs

    def __init__(self):
        self.recorded = 0

    def has_stream(self):
        return True

    def clear(self):
        """A tape's memory goes with its replay."""

    @contextlib.contextmanager
    def recording(self):
        self.recorded += 1
        with Tape() as tape:
            yield tape.replay

    def record(self, action):
        with self.recording() as replay:
            action()
        return replay
