"""Adversarial training on fused Triton kernels, one CUDA graph a step."""

from typing import TYPE_CHECKING

from fastcore_at.lazy import imported_on_use

if TYPE_CHECKING:
    from fastcore_at.engine.fusion import accelerate
    from fastcore_at.engine.loss import make_loss
    from fastcore_at.engine.step import make_step
    from fastcore_at.errors import InputError
    from fastcore_at.evaluation import evaluate
    from fastcore_at.models.loading import load
    from fastcore_at.training import train
    from fastcore_at.training.report import report
    from fastcore_at.training.sweeps import sweep

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "accelerate",
    "evaluate",
    "load",
    "make_loss",
    "make_step",
    "report",
    "sweep",
    "train",
]
__getattr__ = imported_on_use(
    __name__,
    InputError="errors",
    accelerate="engine.fusion",
    evaluate="evaluation",
    load="models.loading",
    make_loss="engine.loss",
    make_step="engine.step",
    report="training.report",
    sweep="training.sweeps",
    train="training",
)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
