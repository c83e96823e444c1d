"""Training methods, and the registry of their names."""

from typing import Any

from fastcore_at.attacks import DEFAULT_EPS
from fastcore_at.errors import InputError
from fastcore_at.methods.base import Batch, Method, Outcome, Task
from fastcore_at.methods.law import Law, LawPaper
from fastcore_at.methods.network import Network, Output
from fastcore_at.methods.pgd import FgsmRs, Pgd
from fastcore_at.options import convert_all, option_types, unknown
from fastcore_at.plugins import import_named

__all__ = [
    "METHODS",
    "Batch",
    "Method",
    "Network",
    "Outcome",
    "Output",
    "Task",
    "create_method",
    "find_method",
]

METHODS: dict[str, type[Method]] = {"law": Law, "law-paper": LawPaper, "fgsm-rs": FgsmRs, "pgd": Pgd}


def find_method(method: str | type[Method]) -> type[Method]:
    """The class for a registered name, for `MODULE:CLASS`, or the class itself."""
    if isinstance(method, str) and ":" not in method:
        if method not in METHODS:
            raise unknown("method", method, METHODS)
        return METHODS[method]
    found = import_named(method) if isinstance(method, str) else method
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InputError(f"{method} is not a subclass of fastcore_at.methods.Method.")
    return found


def create_method(method: str | type[Method], **options: Any) -> Method:
    cls = find_method(method)
    options = convert_all(options, option_types(cls))
    if options.get("norm") == "l2":
        options.setdefault("eps", DEFAULT_EPS["l2"])
    return cls(**options)
