"""Runs the GPU path on meta tensors, to see what it would launch."""

from collections.abc import Sequence
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from fastcore_at.kernels.operator import NAMESPACE, OPERATORS


class Rehearsal(TorchDispatchMode):
    """Sends our operators to their Triton bodies, whose launches `launch.recording()` then collects.

    Subclasses see every stock operator, those inside the bodies too, by overriding `stock`.
    """

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.namespace != NAMESPACE:
            return self.stock(func, args, kwargs or {})
        operator = OPERATORS[func.overloadpacket.__name__]
        with self:
            return (operator.triton if operator.accepts(*args) else operator.reference)(*args)

    def stock(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)
