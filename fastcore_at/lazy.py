"""Names that a package imports on first use, so that the command line starts without PyTorch."""

import importlib
from collections.abc import Callable
from typing import Any


def imported_on_use(package: str, **homes: str) -> Callable[[str], Any]:
    """The package's `__getattr__`. `homes` gives each name's module, inside the package."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return find
