"""Plain nn.Modules, and their checkpoints."""

from typing import TYPE_CHECKING

from fastcore_at.lazy import imported_on_use

if TYPE_CHECKING:
    from fastcore_at.models.modules import Normalized, evaluating, logits_of
    from fastcore_at.models.zoo import build_model

__all__ = ["Normalized", "build_model", "evaluating", "logits_of"]
__getattr__ = imported_on_use(
    __name__, Normalized="modules", build_model="zoo", evaluating="modules", logits_of="modules"
)
