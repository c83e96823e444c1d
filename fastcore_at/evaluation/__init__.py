"""Clean and robust accuracy."""

import importlib
from typing import TYPE_CHECKING, Any

from fastcore_at.evaluation.names import attack_names

if TYPE_CHECKING:
    from fastcore_at.evaluation.results import Evaluation, Examples, Progress
    from fastcore_at.evaluation.scoring import evaluate

__all__ = ["Evaluation", "Examples", "Progress", "attack_names", "evaluate"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `names` loads without PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "scoring" if name == "evaluate" else "results"
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)
