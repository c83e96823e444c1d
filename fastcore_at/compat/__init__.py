"""Other projects' call signatures, on our attacks. docs/compat.md lists each difference."""

from fastcore_at.compat import torchattacks
from fastcore_at.compat.autoattack import AutoAttack
from fastcore_at.compat.cache import clear_cache
from fastcore_at.compat.precision import set_precision
from fastcore_at.compat.robust_overfitting import attack_pgd
from fastcore_at.compat.robustbench import benchmark
from fastcore_at.compat.trades import mart_loss, trades_loss

__all__ = [
    "AutoAttack",
    "attack_pgd",
    "benchmark",
    "clear_cache",
    "mart_loss",
    "set_precision",
    "torchattacks",
    "trades_loss",
]
