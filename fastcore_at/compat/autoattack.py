"""The `AutoAttack` class of fra31/auto-attack."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fastcore_at.attacks.losses import margins
from fastcore_at.compat.arguments import NORMS, count, pick, radius
from fastcore_at.compat.suite import STAGES, Outcome, Stage, refuse_eot, run_suite
from fastcore_at.engine.inputs import check_types
from fastcore_at.errors import InputError
from fastcore_at.evaluation.judge import Judge
from fastcore_at.evaluation.names import STANDARD

logger = logging.getLogger("fastcore_at")


# With slots, a setting that we lack raises, and is not silently ignored.
@dataclass(slots=True)
class _APGDSettings:
    n_restarts: int
    n_iter: int = 100
    n_target_classes: int = 9
    eot_iter: int = 1
    thr_decr: float = 0.75
    verbose: bool = False


@dataclass(slots=True)
class _FABSettings:
    n_restarts: int = 1
    n_iter: int = 100
    n_target_classes: int = 9
    verbose: bool = False


@dataclass(slots=True)
class _SquareSettings:
    n_restarts: int = 1
    n_queries: int = 5000
    verbose: bool = False


class _Function(nn.Module):
    """Any callable as a module. Its `forward` is an attribute, so nothing traces it or keeps its graphs."""

    def __init__(self, function: Callable[[Tensor], Tensor], device: torch.device | str) -> None:
        super().__init__()
        self.forward = function
        self.register_buffer("place", torch.empty(0, device=device), persistent=False)


class AutoAttack:
    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        norm: str = "Linf",
        eps: float = 0.3,
        seed: int | None = None,
        verbose: bool = True,
        attacks_to_run: Sequence[str] = [],
        version: str = "standard",
        is_tf_model: bool = False,
        device: torch.device | str = "cuda",
        log_path: str | Path | None = None,
    ) -> None:
        if is_tf_model:
            raise InputError("TensorFlow models are not supported.")
        pick("norm", norm, NORMS)
        standard = pick("version", version, {"standard": True, "custom": False})
        if standard and attacks_to_run:
            raise InputError("The standard version has its own attacks. Use version='custom' to choose them.")
        self.model, self.norm, self.epsilon, self.seed, self.verbose = model, norm, eps, seed, verbose
        self.version, self.is_tf_model, self.device, self.log_path = version, is_tf_model, device, log_path
        self.attacks_to_run = list(STANDARD if standard else attacks_to_run)
        self.apgd, self.apgd_targeted = _APGDSettings(1 if standard else 5), _APGDSettings(1)
        self.fab, self.square = _FABSettings(), _SquareSettings()

    def get_logits(self, x: Tensor) -> Tensor:
        return self.model(x)

    def run_standard_evaluation(
        self,
        x_orig: Tensor,
        y_orig: Tensor,
        bs: int = 250,
        return_labels: bool = False,
        state_path: Path | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Adversarial images, or with `return_labels` those and the model's predictions for them."""
        images = self.attack(x_orig, y_orig, self.attacks_to_run, state_path).images
        return (images, self._predictions(images, y_orig, bs)) if return_labels else images

    def run_standard_evaluation_individual(
        self, x_orig: Tensor, y_orig: Tensor, bs: int = 250, return_labels: bool = False
    ) -> dict[str, Tensor | tuple[Tensor, Tensor]]:
        """The same by attack, each run on all the samples."""
        found = {name: self.attack(x_orig, y_orig, [name]).images for name in self.attacks_to_run}
        return {
            name: (images, self._predictions(images, y_orig, bs)) if return_labels else images
            for name, images in found.items()
        }

    def clean_accuracy(self, x_orig: Tensor, y_orig: Tensor, bs: int = 250) -> float:
        right = margins(self._logits(x_orig, y_orig, bs), y_orig.cpu().long()) > 0
        accuracy = int(right.sum()) / len(right)
        self._log(f"clean accuracy: {accuracy:.2%}")
        return accuracy

    def attack(self, x: Tensor, y: Tensor, names: Sequence[str], state_path: Path | None = None) -> Outcome:
        """The images together with our own record of the evaluation. The original has no such method."""
        if not names:
            raise InputError(f"attacks_to_run is empty. Choose from {', '.join(STAGES)}.")
        stages, norm = list(map(self._stage, names)), pick("norm", self.norm, NORMS)
        model = self._module()
        if any(module.training for module in model.modules()) and not isinstance(model, _Function):
            logger.warning("The model is in train mode. It is attacked and scored in eval mode.")
        resume = None if state_path is None else Path(state_path)
        # Progress can only be taken up under the seed that it was made with.
        seed = 0 if self.seed is None and resume else self.seed
        self._log(f"using {self.version} version including {', '.join(names)}.")
        outcome = run_suite(model, x, y, stages, radius(self.epsilon, norm), norm, seed, resume=resume)
        self._log("\n".join(outcome.lines()))
        return outcome

    def _stage(self, name: str) -> Stage:
        pick("attack", name, dict.fromkeys(STAGES))
        if name == "square":
            queries = count("n_queries", self.square.n_queries, 1)
            return Stage(name, queries, count("n_restarts", self.square.n_restarts, 1))
        settings = {"fab-t": self.fab, "apgd-t": self.apgd_targeted}.get(name, self.apgd)
        assert isinstance(settings, _APGDSettings | _FABSettings)
        sizes = count("n_iter", settings.n_iter, 1), count("n_restarts", settings.n_restarts, 1)
        targets = count("n_target_classes", settings.n_target_classes, 1) if name.endswith("-t") else 0
        if isinstance(settings, _FABSettings):
            return Stage(name, *sizes, targets)
        refuse_eot(settings.eot_iter)
        return Stage(name, *sizes, targets, settings.thr_decr)

    def _module(self) -> nn.Module:
        return self.model if isinstance(self.model, nn.Module) else _Function(self.model, self.device)

    def _predictions(self, x: Tensor, y: Tensor, bs: int) -> Tensor:
        return self._logits(x, y, bs).argmax(1).to(y)

    def _logits(self, x: Tensor, y: Tensor, bs: int) -> Tensor:
        check_types(x, y)
        batches = np.split(np.arange(len(x)), range(bs, len(x), count("bs", bs, 1)))
        judge = Judge(self._module(), x.detach(), y)
        with judge.sitting():
            return torch.cat([judge.logits(judge.images(index), bs) for index in batches])

    def _log(self, line: str) -> None:
        if not self.verbose:
            return
        print(line)
        if self.log_path is not None:
            with Path(self.log_path).open("a") as log:
                print(line, file=log)
