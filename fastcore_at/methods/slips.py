"""Slips in a user's method that Python would let pass, so that some other method trains under its name."""

import functools
import inspect
import logging
from collections.abc import Iterator
from types import CodeType

from fastcore_at.errors import InputError
from fastcore_at.methods.base import Method
from fastcore_at.plugins import function_of

logger = logging.getLogger("fastcore_at")


@functools.cache
def check_attributes(method: type[Method]) -> None:
    ours = [base for base in method.__mro__ if base.__module__.startswith(f"{__package__}.")]
    theirs = [base for base in method.__mro__ if base not in ours and issubclass(base, Method)]
    own = {name: value for base in reversed(theirs) for name, value in vars(base).items() if name[0] != "_"}
    for name, value in own.items():
        if not callable(getattr(method, name)) and any(
            inspect.isfunction(vars(base).get(name)) for base in ours
        ):
            raise InputError(f"{method.__name__}.{name} = {value!r} hides the function {name}(). Rename it.")
    functions = (function_of(member) for base in method.__mro__ for member in vars(base).values())
    used = {name for each in functions if inspect.isfunction(each) for name in _names(each.__code__)}
    known = used | method.option_types().keys() | {name for base in ours for name in dir(base)}
    if idle := [name for name in own if name not in known]:
        logger.warning(
            "%s sets %s, which neither it nor the engine reads. `fastcore-at methods` lists the options.",
            method.__name__,
            ", ".join(idle),
        )


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
