"""APGD, APGDT and torchattacks' short AutoAttack. A sample that they do not fool comes back clean."""

from torch import Tensor, nn

from fastcore_at.compat.arguments import NORMS, count, pick, radius
from fastcore_at.compat.suite import Stage, refuse_eot, run_suite
from fastcore_at.compat.torchattacks.attack import Attack
from fastcore_at.errors import InputError


class _Suite(Attack):
    def __init__(
        self, name: str, model: nn.Module, norm: str, eps: float, seed: int | None, verbose: bool
    ) -> None:
        super().__init__(name, model)
        self.norm, self.eps, self.seed, self.verbose = norm, eps, seed, verbose

    def _stages(self) -> list[Stage]:
        raise NotImplementedError

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is None:
            raise InputError(f"{self.attack} needs labels.")
        if self._model_training:
            raise InputError(f"{self.attack} attacks in eval mode only. PGD supports model_training=True.")
        norm, statistics = pick("norm", self.norm, NORMS), None
        if self._normalizing:
            mean, std = (tuple(values.flatten().tolist()) for values in self._statistics(images))
            statistics = mean, std
        x, eps = images.to(self.device), radius(self.eps, norm)
        outcome = run_suite(
            self.model, x, labels, self._stages(), eps, norm, self.seed, statistics=statistics
        )
        if self.verbose:
            print(*outcome.lines(), sep="\n")
        return outcome.images


class APGD(_Suite):
    def __init__(
        self,
        model: nn.Module,
        norm: str = "Linf",
        eps: float = 8 / 255,
        steps: int = 10,
        n_restarts: int = 1,
        seed: int = 0,
        loss: str = "ce",
        eot_iter: int = 1,
        rho: float = 0.75,
        verbose: bool = False,
    ) -> None:
        super().__init__("APGD", model, norm, eps, seed, verbose)
        self.steps, self.n_restarts, self.loss = steps, n_restarts, loss
        self.eot_iter, self.thr_decr = eot_iter, rho

    def _stages(self) -> list[Stage]:
        return [_apgd(self, pick("loss", self.loss, {"ce": "apgd-ce", "dlr": "apgd-dlr"}), 0)]


class APGDT(_Suite):
    def __init__(
        self,
        model: nn.Module,
        norm: str = "Linf",
        eps: float = 8 / 255,
        steps: int = 10,
        n_restarts: int = 1,
        seed: int = 0,
        eot_iter: int = 1,
        rho: float = 0.75,
        verbose: bool = False,
        n_classes: int = 10,
    ) -> None:
        super().__init__("APGDT", model, norm, eps, seed, verbose)
        self.steps, self.n_restarts, self.n_target_classes = steps, n_restarts, n_classes - 1
        self.eot_iter, self.thr_decr = eot_iter, rho

    def _stages(self) -> list[Stage]:
        return [_apgd(self, "apgd-t", count("n_classes - 1", self.n_target_classes, 1))]


def _apgd(attack: APGD | APGDT, name: str, targets: int) -> Stage:
    refuse_eot(attack.eot_iter)
    sizes = count("steps", attack.steps, 1), count("n_restarts", attack.n_restarts, 1)
    return Stage(name, *sizes, targets, attack.thr_decr)


class AutoAttack(_Suite):
    """As in torchattacks, the gradient attacks take 10 steps. The official suite's take 100."""

    def __init__(
        self,
        model: nn.Module,
        norm: str = "Linf",
        eps: float = 8 / 255,
        version: str = "standard",
        n_classes: int = 10,
        seed: int | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__("AutoAttack", model, norm, eps, seed, verbose)
        self.version, self.n_classes = version, n_classes
        self._stages()

    def _stages(self) -> list[Stage]:
        pick("version", self.version, {"standard": None})
        targets = count("n_classes", self.n_classes, 2) - 1
        targeted = (Stage(name, 10, targets=targets) for name in ("apgd-t", "fab-t"))
        return [Stage("apgd-ce", 10), *targeted, Stage("square", 5000)]
