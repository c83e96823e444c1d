"""Clean and robust accuracy."""

from typing import TYPE_CHECKING

from fastcore_at.evaluation.names import attack_names
from fastcore_at.lazy import imported_on_use

if TYPE_CHECKING:
    from fastcore_at.evaluation.results import Evaluation, Examples, Progress
    from fastcore_at.evaluation.scoring import evaluate

__all__ = ["Evaluation", "Examples", "Progress", "attack_names", "evaluate"]
__getattr__ = imported_on_use(
    __name__, Evaluation="results", Examples="results", Progress="results", evaluate="scoring"
)
