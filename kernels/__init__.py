"""Triton kernels, each a torch.library operator beside its PyTorch reference."""

from fastcore_at.kernels.autoaugment import auto_augment
from fastcore_at.kernels.gather import gather_batch
from fastcore_at.kernels.lipschitz import lipschitz_ratio
from fastcore_at.kernels.perturb import l2_step, project, sign_step
from fastcore_at.kernels.philox import make_key
from fastcore_at.kernels.plane import plane_step
from fastcore_at.kernels.sgd import sgd_average
from fastcore_at.kernels.starts import bernoulli_init, normal_init, uniform_init

__all__ = [
    "auto_augment",
    "bernoulli_init",
    "gather_batch",
    "l2_step",
    "lipschitz_ratio",
    "make_key",
    "normal_init",
    "plane_step",
    "project",
    "sgd_average",
    "sign_step",
    "uniform_init",
]
