"""Places inside a model where a method reads or changes the activations."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor, nn

from fastcore_at.errors import InputError
from fastcore_at.models import Normalized

Tap = Callable[[Tensor], Tensor]


def find_module(model: nn.Module, names: str, option: str) -> nn.Module:
    """The first of the alternatives in `names`, which | separates. Users name modules inside `Normalized`."""
    modules = dict((model.model if isinstance(model, Normalized) else model).named_modules())
    for name in names.split("|"):
        if name in modules:
            return modules[name]
    children = ", ".join(name for name in modules if name and "." not in name)
    raise InputError(f"{option}={names!r} names no module of the model, which has {children}.")


class Taps:
    """`relays` stay the same functions, so that a trace of the model outlives each call's own."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        self._current: list[Tap] = []
        self.relays = {find_module(model, name, "sites"): self._relay(n) for n, name in enumerate(names)}

    def _relay(self, number: int) -> Tap:
        def tap(activation: Tensor) -> Tensor:
            return self._current[number](activation)

        return tap

    @contextlib.contextmanager
    def relaying(self, taps: Iterable[Tap]) -> Iterator[None]:
        self._current = list(taps)
        try:
            yield
        finally:
            self._current = []
