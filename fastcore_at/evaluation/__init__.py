"""Clean and robust accuracy."""

from fastcore_at.evaluation.scoring import Evaluation, evaluate

__all__ = ["Evaluation", "evaluate"]
