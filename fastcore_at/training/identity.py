"""Hashes of the user's own code, which counts as a setting of the run."""

import hashlib
import inspect
import re
from collections.abc import Iterable

from torch import nn

# Their code changes with their versions, which must not turn a stored run into another one.
_LIBRARIES = ("fastcore_at", "torch", "torchvision", "timm", "builtins", "abc")


def model_digest(model: nn.Module, own: bool) -> str:
    """Its tensors' shapes and, for a user's own model, the kinds of its layers and their code."""
    parts = [f"{name} {tuple(tensor.shape)}" for name, tensor in model.state_dict().items()]
    if own:
        kinds = [type(module) for module in model.modules()]
        parts += [*(kind.__name__ for kind in kinds), code_digest(dict.fromkeys(kinds))]
    return _digest(parts)


def code_digest(classes: Iterable[type]) -> str:
    """The classes' functions, with the functions and numbers of their modules that those use."""
    bases = [
        base for cls in classes for base in cls.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES
    ]
    pending = [member for base in bases for _, member in sorted(vars(base).items())]
    sources: list[str] = []
    while pending:
        member = pending.pop()
        function = inspect.unwrap(getattr(member, "fget", getattr(member, "__func__", member)))
        # Dataclasses generate functions that have no source.
        if not inspect.isfunction(function) or "__create_fn__" in function.__code__.co_qualname:
            continue
        if function.__module__ == "dataclasses":
            continue
        try:
            source = inspect.getsource(function)
        except OSError:
            source = function.__code__.co_code.hex()
        if source not in sources:
            sources.append(source)
            for name in sorted(set(re.findall(r"\w+", source)) & function.__globals__.keys()):
                used = function.__globals__[name]
                if isinstance(used, int | float) and name.isupper():
                    sources.append(f"{name} = {used}")
                elif getattr(used, "__module__", None) == function.__module__:
                    pending.append(used)
    return _digest(sources)


def _digest(parts: list[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]
