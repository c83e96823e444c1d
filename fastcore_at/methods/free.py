"""Free adversarial training: each batch is replayed, and the weights' backward pass also moves the attack."""

import torch
from torch import Tensor

from fastcore_at.methods.base import GATE_OPTIONS, Method, Outcome
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.network import Network
from fastcore_at.methods.sources import STANDARDIZED
from fastcore_at.methods.state import State, Task, leading_rows
from fastcore_at.options import Count


class Free(Method):
    summary = "Replays each batch, with one backward pass for both the weights and the perturbation"
    paper = "Shafahi et al., Adversarial Training for Free!, 2019"
    guesses = "Follows the CIFAR-10 code of Wong et al., which boxes the perturbation only after its step."
    recipe = {"schedule": "cyclic", "epochs": 10, "lr": 0.04}
    presets = {
        **STANDARDIZED,
        "imagenet": {
            "replays": 4,
            "epochs": 23,
            "batch_size": 256,
            "schedule": "multistep",
            "lr": 0.1,
            "milestones": (8 / 23, 16 / 23),
            "weight_decay": 1e-4,
        },
    }
    # No pass comes before the attack, so the gate has nothing to compare with.
    fixed = GATE_OPTIONS

    replays: Count = 8
    carry_over: bool = True
    """Whether a batch starts from the last one's perturbation, or from none."""

    def passes(self) -> tuple[int, int, int]:
        return self.replays, 0, self.replays

    def updates_per_batch(self) -> int:
        return self.replays

    def create_state(self, task: Task) -> State:
        return {"delta": task.image_for_each_place()}

    def loss(self, network: Network, batch: Batch) -> Outcome:
        delta = leading_rows(batch.state["delta"], batch.x)
        point = (batch.x + delta).requires_grad_()

        def move(gradient: Tensor) -> None:
            torch.sub(self.step(point, gradient, batch.x), batch.x, out=delta)
            if not self.carry_over:
                delta.mul_((batch.noise.key[1] + 1) % self.replays != 0)

        def fit(batch: Batch) -> Outcome:
            logits = network(point).logits
            return Outcome(self.cross_entropy(logits, batch), logits, input_gradient=(point, move))

        return self.minimize(network, batch, fit)
