"""A method's own networks, each with its optimiser's state on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from fastcore_at.methods.whole import Whole


class Learner:
    def __init__(self, module: nn.Module, lr: float, weight_decay: float, whole: Whole) -> None:
        self.module, self._lr, self._weight_decay, self._whole = module, lr, weight_decay, whole
        self.parameters: list[Tensor] = list(module.parameters())
        self._kept: dict[str, list[Tensor]] = {}

    def _keep(self, kind: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Save one tensor for each parameter with the run."""
        return self._kept.setdefault(kind, list(tensors))

    def _finite(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """The whole batch's, laid out as the parameters for fused kernels. An fp16 overflow counts as 0."""
        pairs = zip(gradients, self.parameters, strict=True)
        finite = [torch.nan_to_num(g, 0, 0, 0, out=torch.empty_like(p)) for g, p in pairs]
        self._whole.average(finite, finite[0].dtype)
        return finite

    def tensors(self) -> dict[str, Tensor]:
        names = [name for name, _ in self.module.named_parameters()]
        return self.module.state_dict() | {
            f"{kind}.{name}": tensor
            for kind, tensors in self._kept.items()
            for name, tensor in zip(names, tensors, strict=True)
        }


class AdamLearner(Learner):
    def __init__(self, module: nn.Module, lr: float, weight_decay: float, whole: Whole) -> None:
        super().__init__(module, lr, weight_decay, whole)
        self._means = self._keep("adam.mean", [torch.zeros_like(p) for p in self.parameters])
        self._squares = self._keep("adam.square", [torch.zeros_like(p) for p in self.parameters])
        self._steps = self._keep("adam.step", [p.new_zeros((), dtype=torch.float32) for p in self.parameters])

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor]) -> None:
        """One step down `gradients`, which are those of `parameters`."""
        moments = self._means, self._squares, list[Tensor](), self._steps
        adam(
            *(self.parameters, self._finite(gradients), *moments),
            fused=True,
            amsgrad=False,
            maximize=False,
            lr=self._lr,
            weight_decay=self._weight_decay,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
        )


class SgdLearner(Learner):
    """The gradients are first clipped, together, to the length `clip_norm`."""

    def __init__(
        self,
        module: nn.Module,
        lr: float,
        weight_decay: float,
        whole: Whole,
        momentum: float,
        clip_norm: float,
    ) -> None:
        super().__init__(module, lr, weight_decay, whole)
        self._momentum, self._clip_norm = momentum, clip_norm
        if momentum:
            self._velocity = self._keep("sgd.velocity", [torch.zeros_like(p) for p in self.parameters])

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], level: Tensor | None = None) -> None:
        """`level` scales the rate."""
        moves = self._finite(gradients)
        length = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(moves)))
        torch._foreach_mul_(moves, (self._clip_norm / (length + 1e-6)).clamp_(max=1))
        if self._weight_decay:
            torch._foreach_add_(moves, self.parameters, alpha=self._weight_decay)
        if self._momentum:
            torch._foreach_add_(moves, self._velocity, alpha=self._momentum)
            torch._foreach_copy_(self._velocity, moves)
        if level is not None:
            torch._foreach_mul_(moves, level)
        torch._foreach_add_(self.parameters, moves, alpha=-self._lr)
