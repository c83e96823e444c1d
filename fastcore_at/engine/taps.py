"""Places inside a model where a method reads or changes the activations."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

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


def run_hooked(
    model: nn.Module, images: Tensor, features: nn.Module | None, taps: Mapping[nn.Module, Tap]
) -> tuple[Tensor, Tensor | None]:
    """The plain model's result, and the output of `features` or else the input of its last Linear."""
    seen: list[Tensor] = []
    with contextlib.ExitStack() as hooks:
        for module in taps:
            hooks.enter_context(module.register_forward_hook(lambda m, _, out: taps[m](out)))
        if features is not None:
            # A copy, since an in-place activation may follow.
            hooks.enter_context(features.register_forward_hook(lambda _, args, out: seen.append(out.clone())))
        else:
            for linear in (module for module in model.modules() if isinstance(module, nn.Linear)):
                hooks.enter_context(linear.register_forward_pre_hook(lambda _, args: seen.append(args[0])))
        return model(images), seen[-1] if seen else None
