"""Hashes of the user's own code, which counts as a setting of the run."""

import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastcore_at.plugins import function_of, is_installed

# Their code changes with their versions, which must not turn a stored run into another one.
_LIBRARIES = ("fastcore_at", "torch", "torchvision", "timm", "builtins", "abc")
# After a name, this shows it to be a log or a cache, and no constant.
_WRITES = r"(\.(append|extend|add|update|setdefault)\(|(\[.*\]|\.\w+)\s*[-+]?=[^=])"


def model_digest(model: nn.Module, own: bool) -> str:
    """Its tensors' shapes and, for a user's own model, the kinds of its layers and their code."""
    parts = [f"{name} {tuple(tensor.shape)}" for name, tensor in model.state_dict().items()]
    if own:
        kinds = [type(module) for module in model.modules()]
        parts += [*(kind.__name__ for kind in kinds), code_digest(dict.fromkeys(kinds))]
    return _digest(parts)


def code_digest(roots: Iterable[object]) -> str:
    """Of classes or functions, with the user's functions, classes and constants that they reach."""
    return _digest(_Walk(roots).parts)


def _digest(parts: list[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]


def _is_library(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] in _LIBRARIES


def _is_own(module: str | None) -> bool:
    """Whether it is the user's, and not installed. Imports nothing."""
    top = (module or "builtins").partition(".")[0]
    if top == "__main__" or _is_library(top):
        return top == "__main__"
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:
        return False
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return not all(is_installed(Path(place)) for place in filter(None, places))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _imported(function: FunctionType, steps: list[dis.Instruction]) -> Iterator[tuple[str, object]]:
    """The user's modules that the function imports in its body."""
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (level.argval or _is_own(step.argval)):
            # It may be in a branch that never runs.
            with contextlib.suppress(ImportError):
                yield (
                    step.argval,
                    __import__(step.argval, function.__globals__, {}, names.argval, level.argval),
                )


class _Walk:
    """Follows names, not files, so that the rest of a script may change."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.parts: list[str] = []
        self._pending: list[Any] = []
        self._seen: dict[object, object] = {}
        for root in roots:
            if isinstance(root, type):
                self._add_class(root, again=True)
            else:
                self._add_value("factory", root, frozenset())
        while self._pending:
            self._add_function(self._pending.pop())

    def _is_new(self, value: object, attributes: frozenset[str] = frozenset()) -> bool:
        is_new = (key := (id(value), attributes)) not in self._seen
        # Kept, so that its id is not used again.
        self._seen[key] = value
        return is_new

    def _add_class(self, cls: type, again: bool = False) -> None:
        # What overrides a library's attribute, or is an option, shows in the run's settings.
        libraries = [base for base in cls.__mro__ if _is_library(base.__module__)]
        known = {
            *getattr(cls, "__dataclass_fields__", ()),
            *(name for base in libraries for name in vars(base)),
        }
        for base in cls.__mro__:
            if base not in libraries and (self._is_new(base) or again):
                for name, member in sorted(vars(base).items()):
                    self._pending.append(member)
                    is_constant = name not in known and not name.startswith(("__", "_abc_"))
                    if is_constant and _is_own(base.__module__) and not inspect.isroutine(member):
                        self._add_value(name, member, frozenset())

    def _add_function(self, member: Any) -> None:
        function = function_of(member)
        # Dataclasses generate functions that have no source.
        if not inspect.isfunction(function) or "__create_fn__" in function.__code__.co_qualname:
            return
        if function.__module__ == "dataclasses":
            return
        try:
            source = inspect.getsource(function)
        except OSError:
            source = function.__code__.co_code.hex()
        if not self._is_new(function):
            return
        is_repeat = source in self.parts
        self.parts += [source] * (not is_repeat)
        words, scope = set(re.findall(r"\w+", source)), function.__globals__
        for name in sorted(words & scope.keys()):
            if isinstance(used := scope[name], int | float) and name.isupper():
                self.parts += [f"{name} = {used}"] * (not is_repeat)
            elif getattr(used, "__module__", None) == function.__module__:
                self._pending.append(used)
        if _is_own(function.__module__):
            self._add_uses(function, source, words)

    def _add_uses(self, function: FunctionType, source: str, words: set[str]) -> None:
        steps, scope = list(_instructions(function.__code__)), function.__globals__
        attributes = frozenset(words | {step.argval for step in steps if step.opname == "LOAD_ATTR"})
        read, written = (
            {step.argval for step in steps if step.opname == kind} for kind in ("LOAD_GLOBAL", "STORE_GLOBAL")
        )
        # Defaults and decorators are read outside the function's own code.
        read |= set(re.findall(r"[=@]\s*(\w+)", re.split(r":\s*\n", source)[0]))
        used = {name: scope[name] for name in (read - written) & scope.keys()}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            # A cell may be empty.
            with contextlib.suppress(ValueError):
                used[name] = cell.cell_contents
        for name, value in [*sorted(used.items()), *_imported(function, steps)]:
            if not re.search(rf"\b{re.escape(name)}{_WRITES}", source):
                self._add_value(name, value, attributes)

    def _add_value(self, name: str, value: Any, attributes: frozenset[str]) -> None:
        """Of a module or a namespace, only the `attributes` that the code names count."""
        if value is None or isinstance(value, int | float | str | bytes | np.number | Enum | torch.dtype):
            self._add_constant(name, value)
        elif isinstance(value, Tensor):
            self._add_value(name, value.detach().cpu().double().numpy(), attributes)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._add_constant(name, hashlib.sha256(value.tobytes()).hexdigest())
        elif isinstance(value, type) or inspect.isroutine(value):
            if not _is_own(getattr(value, "__module__", None)):
                # As in `ACTIVATION = nn.ReLU`. Under its own name, the source says it all.
                if (real := getattr(value, "__name__", name)) != name.rpartition(".")[2]:
                    self._add_constant(name, real)
            elif isinstance(value, type):
                self._add_class(value)
            elif not any(value is other for other in self._pending):
                self._pending.append(value)
        elif self._is_new(value, attributes):
            for key, inner in self._contents(value, attributes):
                self._add_value(f"{name}.{key}", inner, attributes)

    def _add_constant(self, name: str, value: object) -> None:
        if (line := f"{name} = {value}") not in self.parts:
            self.parts.append(line)

    def _contents(self, value: Any, attributes: frozenset[str]) -> Iterable[tuple[object, object]]:
        if isinstance(value, set | frozenset):
            return enumerate(sorted(value, key=str))
        if isinstance(value, list | tuple):
            return enumerate(value)
        if isinstance(value, dict):
            return ((getattr(key, "__name__", key), inner) for key, inner in value.items())
        if isinstance(value, functools.partial):
            return enumerate((value.func, value.args, value.keywords))
        held = sorted(getattr(value, "__dict__", {}).items())
        if inspect.ismodule(value):
            is_namespace = _is_own(value.__name__)
        else:
            is_namespace = isinstance(value, SimpleNamespace | Namespace)
        if is_namespace:
            return ((key, inner) for key, inner in held if key in attributes)
        if isinstance(value, nn.Module) or _is_own(type(value).__module__):
            public = ((key, inner) for key, inner in held if key != "training" and not key.startswith("_"))
            return [("class", type(value)), *public]
        return ()
