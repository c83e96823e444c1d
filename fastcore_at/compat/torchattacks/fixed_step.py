"""FGSM, PGD and their kin. They differ in their starts, which are drawn as the originals draw them."""

import torch
from torch import Tensor, nn

from fastcore_at.compat.arguments import count, images_for, number, radius
from fastcore_at.compat.ascent import Ascent, Direction, Given, random_start
from fastcore_at.compat.runner import run
from fastcore_at.compat.torchattacks.attack import Attack
from fastcore_at.errors import InputError
from fastcore_at.kernels.perturb import Norm


class _FixedStep(Attack):
    _norm: Norm = "linf"
    _labelled = True
    alpha: float
    steps: int

    def __init__(self, name: str, model: nn.Module, eps: float) -> None:
        super().__init__(name, model)
        self.eps = eps
        if self._labelled:
            self.supported_mode = ["default", "targeted"]

    def _stride(self) -> tuple[float, int]:
        """The size and the number of the steps."""
        return self.alpha, self.steps

    def _start(self, x: Tensor, eps: float) -> Tensor:
        return x

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        if not self._labelled:
            x, labels = images_for(self.model, images).to(self.device), None
        elif labels is None:
            raise InputError(f"{self.attack} needs labels.")
        else:
            x = images_for(self.model, images, labels).to(self.device)
            labels = labels.to(x.device)
            if self.targeted:
                labels = self.get_target_label(x.clone(), labels.clone()).to(x.device)
                images_for(self.model, x, labels)
        eps, (step_size, steps) = radius(self.eps, self._norm), self._stride()
        given = Given(x, self._start(x, eps), eps, number("alpha", step_size), labels)
        if self._normalizing:
            mean, std = (values.to(x.dtype) for values in self._statistics(x))
            given = given._replace(scale=1 / std, shift=-mean / std)
        direction: Direction = "astray" if labels is None else "toward" if self.targeted else "away"
        ascent = Ascent(self._norm, count("steps", steps), direction)
        return run(self.model, ascent, given).point


class FGSM(_FixedStep):
    def __init__(self, model: nn.Module, eps: float = 8 / 255) -> None:
        super().__init__("FGSM", model, eps)

    def _stride(self) -> tuple[float, int]:
        return self.eps, 1


class FFGSM(_FixedStep):
    def __init__(self, model: nn.Module, eps: float = 8 / 255, alpha: float = 10 / 255) -> None:
        super().__init__("FFGSM", model, eps)
        self.alpha = alpha

    def _stride(self) -> tuple[float, int]:
        return self.alpha, 1

    def _start(self, x: Tensor, eps: float) -> Tensor:
        # The original draws these and discards them, which moves the generator on.
        torch.randn_like(x)
        return random_start(x, eps, "linf")


class RFGSM(_FixedStep):
    def __init__(
        self, model: nn.Module, eps: float = 8 / 255, alpha: float = 2 / 255, steps: int = 10
    ) -> None:
        super().__init__("RFGSM", model, eps)
        self.alpha, self.steps = alpha, steps

    def _start(self, x: Tensor, eps: float) -> Tensor:
        return torch.randn_like(x).sign_().mul_(self.alpha).add_(x).clamp_(0, 1)


class PGD(_FixedStep):
    def __init__(
        self,
        model: nn.Module,
        eps: float = 8 / 255,
        alpha: float = 2 / 255,
        steps: int = 10,
        random_start: bool = True,
    ) -> None:
        super().__init__("PGD", model, eps)
        self.alpha, self.steps, self.random_start = alpha, steps, random_start

    def _start(self, x: Tensor, eps: float) -> Tensor:
        return random_start(x, eps, self._norm) if self.random_start else x


class PGDL2(PGD):
    """`eps_for_division` has no effect: however small a gradient is, the step has its full length."""

    _norm = "l2"

    def __init__(
        self,
        model: nn.Module,
        eps: float = 1.0,
        alpha: float = 0.2,
        steps: int = 10,
        random_start: bool = True,
        eps_for_division: float = 1e-10,
    ) -> None:
        super().__init__(model, eps, alpha, steps, random_start)
        self.attack, self.eps_for_division = "PGDL2", eps_for_division


class TPGD(_FixedStep):
    _labelled = False

    def __init__(
        self, model: nn.Module, eps: float = 8 / 255, alpha: float = 2 / 255, steps: int = 10
    ) -> None:
        super().__init__("TPGD", model, eps)
        self.alpha, self.steps = alpha, steps

    def _start(self, x: Tensor, eps: float) -> Tensor:
        return torch.randn_like(x).mul_(0.001).add_(x).clamp_(0, 1)
