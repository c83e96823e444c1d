"""What all the attacks share: the model's modes, targets and normalisation."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fastcore_at.compat.arguments import count
from fastcore_at.errors import InputError
from fastcore_at.models import evaluating

TargetMap = Callable[[Tensor, Tensor], Tensor]


class Attack:
    """Subclass it as the original: write `forward`, for images in [0, 1], and call `get_logits`."""

    def __init__(self, name: str, model: nn.Module) -> None:
        self.attack = name
        self.set_model(model)
        self.device: torch.device | str | None = next((weight.device for weight in model.parameters()), None)
        self.attack_mode, self.supported_mode, self.targeted = "default", ["default"], False
        self.normalization_used: dict[str, Tensor] | None = None
        self._target_map: TargetMap | None = None
        self._normalizing = False
        self.set_model_training_mode()

    def forward(self, inputs: Tensor, labels: Any = None) -> Tensor:
        raise NotImplementedError

    def __call__(self, inputs: Tensor, labels: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
        with self._in_attack_mode():
            if self.normalization_used is None:
                return self.forward(inputs, labels, *args, **kwargs)
            self._normalizing = True
            try:
                return self.normalize(self.forward(self.inverse_normalize(inputs), labels, *args, **kwargs))
            finally:
                self._normalizing = False

    def __repr__(self) -> str:
        hidden = ("model", "attack", "supported_mode")
        shown = {key: value for key, value in vars(self).items() if key[0] != "_" and key not in hidden}
        shown["normalization_used"] = self.normalization_used is not None
        return f"{self.attack}({', '.join(f'{key}={value}' for key, value in shown.items())})"

    def set_model(self, model: nn.Module) -> None:
        self.model, self.model_name = model, type(model).__name__

    def set_device(self, device: torch.device | str) -> None:
        self.device = device

    def get_logits(self, inputs: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.model(self.normalize(inputs) if self._normalizing else inputs)

    def save(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError("save is not supported. Call the attack on each batch, and torch.save the results.")

    def set_model_training_mode(
        self, model_training: bool = False, batchnorm_training: bool = False, dropout_training: bool = False
    ) -> None:
        self._model_training = model_training
        flags = {"BatchNorm": batchnorm_training, "Dropout": dropout_training}
        self._kept_in_eval = [kind for kind, training in flags.items() if not training]

    @contextlib.contextmanager
    def _in_attack_mode(self) -> Iterator[None]:
        was_training = self.model.training
        self._switch(self._model_training)
        for module in self.model.modules() if self._model_training else ():
            if any(kind in type(module).__name__ for kind in self._kept_in_eval):
                module.eval()
        try:
            yield
        finally:
            if was_training:
                self._switch(True)

    def _switch(self, training: bool) -> None:
        # An exported module has its mode built in.
        with contextlib.suppress(NotImplementedError):
            self.model.train() if training else self.model.eval()

    def set_normalization_used(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Inputs and outputs are normalised so from now on. eps stays in the units of [0, 1] pixels."""
        given = {"mean": mean, "std": std}
        self.normalization_used = {key: torch.as_tensor(given[key]).reshape(1, -1, 1, 1) for key in given}

    def _statistics(self, like: Tensor) -> tuple[Tensor, Tensor]:
        if self.normalization_used is None:
            raise InputError("Call set_normalization_used first.")
        mean, std = (self.normalization_used[key].to(like.device) for key in ("mean", "std"))
        return mean, std

    def normalize(self, inputs: Tensor) -> Tensor:
        mean, std = self._statistics(inputs)
        return (inputs - mean) / std

    def inverse_normalize(self, inputs: Tensor) -> Tensor:
        mean, std = self._statistics(inputs)
        return inputs * std + mean

    def get_mode(self) -> str:
        return self.attack_mode

    def set_mode_default(self) -> None:
        self.attack_mode, self.targeted = "default", False
        print("Attack mode: default")

    def set_mode_targeted_by_label(self, quiet: bool = False) -> None:
        self._aim("label", lambda inputs, labels: labels, quiet)

    def set_mode_targeted_by_function(self, target_map_function: TargetMap, quiet: bool = False) -> None:
        self._aim("custom", target_map_function, quiet)

    def set_mode_targeted_random(self, quiet: bool = False) -> None:
        self._aim("random", self._random_targets, quiet)

    def set_mode_targeted_least_likely(self, kth_min: int = 1, quiet: bool = False) -> None:
        targets = functools.partial(self._unlikely_targets, count("kth_min", kth_min, 1))
        self._aim("least-likely", targets, quiet)

    def get_target_label(self, inputs: Tensor, labels: Tensor) -> Tensor:
        if self._target_map is None:
            raise InputError("Call one of the set_mode_targeted methods first.")
        return self._target_map(inputs, labels)

    def _aim(self, kind: str, target_map: TargetMap, quiet: bool) -> None:
        if "targeted" not in self.supported_mode:
            raise InputError(f"{self.attack} has no targeted mode.")
        self.attack_mode, self.targeted, self._target_map = f"targeted({kind})", True, target_map
        if not quiet:
            print(f"Attack mode: {self.attack_mode}")

    def _eval_logits(self, inputs: Tensor) -> Tensor:
        with torch.no_grad(), evaluating(self.model):
            return self.get_logits(inputs)

    def _random_targets(self, inputs: Tensor, labels: Tensor) -> Tensor:
        others = self._eval_logits(inputs).shape[1] - 1
        drawn = (others * torch.rand(len(labels), device="cpu")).long().to(labels.device)
        return drawn + (drawn >= labels)

    def _unlikely_targets(self, rank: int, inputs: Tensor, labels: Tensor) -> Tensor:
        logits = self._eval_logits(inputs)
        if rank >= logits.shape[1]:
            raise InputError(f"kth_min is {rank}, but there are only {logits.shape[1] - 1} wrong classes.")
        is_true = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
        return logits.masked_fill(is_true, torch.inf).kthvalue(rank).indices
