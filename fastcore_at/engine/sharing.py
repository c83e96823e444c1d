"""Keeps a method's state the same on all ranks, by how the method declared it."""

from collections.abc import Mapping

from torch import Tensor

from fastcore_at.engine.ranks import Ranks
from fastcore_at.errors import InputError
from fastcore_at.methods import State, Task
from fastcore_at.methods.learners import Learner


class Sharing:
    """After a step, each sample's new row goes to all ranks, and any other changed tensor is averaged.

    Rows for the places of a batch stay with their rank. A learner's weights agree as its gradients do.
    """

    def __init__(self, ranks: Ranks, task: Task, state: State) -> None:
        self._ranks = ranks
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        self._by_sample = _declared(tensors, task.by_sample)
        self.by_place = _declared(tensors, task.by_place)
        self._common = {
            name: tensors[name] for name in tensors if name not in self._by_sample | self.by_place
        }
        learners = (value for value in state.values() if isinstance(value, Learner))
        self._statistics = [b for each in learners for b in each.module.buffers() if b.is_floating_point()]
        for name, tensor in self._common.items() if ranks.world > 1 else ():
            if tensor.ndim > 1 and len(tensor) == task.samples:
                raise InputError(
                    f"The method's state {name!r} has a row for each sample. To train on several ranks, "
                    "make it with task.for_each_sample(...)."
                )

    def versions(self) -> dict[str, int]:
        return {name: tensor._version for name, tensor in (self._by_sample | self._common).items()}

    def share(self, before: Mapping[str, int], index: Tensor | None) -> list[Tensor]:
        """`before` holds the versions at the step's start. Returns the tensors that need averaging."""
        changed = {name for name, version in self.versions().items() if version != before[name]}
        stores = [store for name, store in self._by_sample.items() if name in changed]
        if stores and index is not None:
            everyone = self._ranks.rows(index)
            for store in stores:
                dense = store.permute(0, *sorted(range(1, store.ndim), key=store.stride, reverse=True))
                dense.index_copy_(0, everyone, self._ranks.rows(dense.index_select(0, index)))
        return [tensor for name, tensor in self._common.items() if name in changed] + self._statistics


def _declared(tensors: Mapping[str, Tensor], stores: list[Tensor]) -> dict[str, Tensor]:
    """By memory, so that a view of a store counts too."""
    memory = {store.untyped_storage()._cdata for store in stores}
    return {name: t for name, t in tensors.items() if t.untyped_storage()._cdata in memory}
