"""Plain nn.Modules, and their checkpoints."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastcore_at.models.modules import Normalized, evaluating, logits_of
    from fastcore_at.models.zoo import build_model

__all__ = ["Normalized", "build_model", "evaluating", "logits_of"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `names` loads without PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "zoo" if name == "build_model" else "modules"
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)
