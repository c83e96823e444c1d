"""Clean and robust accuracy."""

from fastcore_at.evaluation.results import Evaluation, Examples, Progress
from fastcore_at.evaluation.scoring import evaluate
from fastcore_at.evaluation.suites import attack_names

__all__ = ["Evaluation", "Examples", "Progress", "attack_names", "evaluate"]
