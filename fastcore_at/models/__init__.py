"""Plain nn.Modules, and their checkpoints."""

from fastcore_at.models.modules import Normalized, evaluating, logits_of
from fastcore_at.models.zoo import build_model

__all__ = ["Normalized", "build_model", "evaluating", "logits_of"]
