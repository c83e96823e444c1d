"""What a method can keep between steps: tensors, an image for each sample, and networks of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from fastcore_at.attacks import Noise
from fastcore_at.errors import InputError
from fastcore_at.methods.batch import known


@dataclass(frozen=True)
class Task:
    """What a method needs to size its state."""

    shape: tuple[int, ...]
    classes: int
    batch_size: int
    noise: Noise
    dtype: torch.dtype = torch.float32
    features: int | None = None
    samples: int | None = None
    pad: int = 0

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.noise.key.device, dtype=self.dtype)

    def images(self, count: int) -> Tensor:
        """`count` blank images, channels-last as batches are."""
        return self.zeros(count, *self.shape[1:], self.shape[0]).movedim(-1, 1)

    def image_for_each_sample(self) -> Tensor:
        return self.images(known(self.samples, "samples"))

    def learner(self, module: nn.Module, lr: float, weight_decay: float = 0.0) -> "Learner":
        return Learner(module.to(self.noise.key.device, self.dtype), lr, weight_decay)


def read_images(store: Tensor, rows: Tensor) -> Tensor:
    """`store[rows]`, still channels-last."""
    return store.movedim(1, -1).index_select(0, rows).movedim(-1, 1)


def write_images(store: Tensor, rows: Tensor, images: Tensor) -> None:
    store.movedim(1, -1).index_copy_(0, rows, images.movedim(1, -1))


def leading_rows(store: Tensor, x: Tensor) -> Tensor:
    """The part of a batch-sized store that a batch, perhaps a short one, uses."""
    if len(x) > len(store):
        raise InputError(
            f"This method's state holds {len(store)} images, as the first batch did, not {len(x)}."
        )
    return store[: len(x)]


class Learner:
    """A method's own network, with Adam's state on the device."""

    def __init__(self, module: nn.Module, lr: float, weight_decay: float) -> None:
        self.module, self._lr, self._weight_decay = module, lr, weight_decay
        self.parameters: list[Tensor] = list(module.parameters())
        self._means, self._squares = ([torch.zeros_like(p) for p in self.parameters] for _ in range(2))
        self._steps = [p.new_zeros((), dtype=torch.float32) for p in self.parameters]

    def step(self, gradients: Sequence[Tensor]) -> None:
        """One step down `gradients`, which are those of `parameters`."""
        with torch.no_grad():
            # The fused kernel wants each gradient laid out as its parameter. An fp16 overflow counts as 0.
            pairs = zip(gradients, self.parameters, strict=True)
            finite = [torch.nan_to_num(g, 0, 0, 0, out=torch.empty_like(p)) for g, p in pairs]
            adam(
                *(self.parameters, finite, self._means, self._squares, list[Tensor](), self._steps),
                fused=True,
                amsgrad=False,
                maximize=False,
                lr=self._lr,
                weight_decay=self._weight_decay,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
            )

    def tensors(self) -> dict[str, Tensor]:
        adam_state = {"mean": self._means, "square": self._squares, "step": self._steps}
        names = [name for name, _ in self.module.named_parameters()]
        return self.module.state_dict() | {
            f"adam.{kind}.{name}": tensor
            for kind, tensors in adam_state.items()
            for name, tensor in zip(names, tensors, strict=True)
        }


State = dict[str, Tensor | Learner]


def tensors_of(state: Mapping[str, Tensor | Learner]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, Learner):
            tensors |= {f"{name}.{key}": tensor for key, tensor in value.tensors().items()}
        elif isinstance(value, Tensor):
            tensors[name] = value
        else:
            raise InputError(f"The method's state {name!r} must be a tensor, or come from task.learner().")
    return tensors
