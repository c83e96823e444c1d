"""FGSM-SDI: a small generator learns the start, from the image and its gradient's sign."""

import torch
from torch import Tensor, nn

from fastcore_at.methods.attacked import Attacked
from fastcore_at.methods.batch import Batch, Clock
from fastcore_at.methods.network import Network, Output
from fastcore_at.methods.sources import OWN_START
from fastcore_at.methods.state import State, Task
from fastcore_at.options import Count, NonNegative, Positive

_WIDTH = 64


class Generator(nn.Module):
    """Up to its final tanh, which the caller takes in fp32."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(2 * channels, _WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(_WIDTH, 1e-3), nn.ReLU()
        )
        self.residual = nn.Sequential(*self._layer(), *self._layer())
        self.head = nn.Sequential(
            nn.BatchNorm2d(_WIDTH, affine=False), nn.Conv2d(_WIDTH, channels, 3, padding=1)
        )

    @staticmethod
    def _layer() -> list[nn.Module]:
        conv = nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1)
        nn.init.xavier_uniform_(conv.weight, gain=2**0.5)
        return [nn.BatchNorm2d(_WIDTH, affine=False), nn.PReLU(), conv]

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.stem(x)
        return self.head(hidden + self.residual(hidden))


class Sdi(Attacked):
    summary = "FGSM-SDI: a generator network, trained against the classifier, makes the start"
    paper = "Jia et al., Boosting Fast Adversarial Training with Learnable Adversarial Initialization, 2022"
    fixed = (*OWN_START, "project", "box")

    box = False
    smoothing = 0.5
    generator_every: Count = 20
    generator_lr: Positive = 1e-3
    generator_decay: NonNegative = 5e-4

    def passes(self) -> tuple[int, int, int]:
        forward, to_input, to_weights = super().passes()
        return forward + 1, to_input + 1, to_weights

    def create_state(self, task: Task) -> State:
        return {"generator": task.learner(Generator(task.shape[0]), self.generator_lr, self.generator_decay)}

    def program(self, clock: Clock[int]) -> str:
        return "generator" if clock.batch % self.generator_every == 0 else "main"

    def start(self, network: Network, batch: Batch) -> Tensor:
        x, generator = batch.x, batch.state["generator"]

        def attack_loss(output: Output) -> Tensor:
            return self.attack_objective(output.logits, batch)

        def sign_at(point: Tensor) -> Tensor:
            return network.gradient(attack_loss, point, mode=self.attack_mode)[0].sign()

        seen = torch.cat((x, sign_at(x)), 1)
        if batch.program == "generator":
            noise = self.eps * network.beside(generator.module.train(), seen).tanh()
            delta = (noise + self.step_scale * self.eps * sign_at(x + noise)).clamp(-self.eps, self.eps)
            slope, _ = network.gradient(lambda output: self.cross_entropy(output.logits, batch), x + delta)
            generator.step(network.gradients(-(delta * slope).sum(), generator.parameters))
        with torch.no_grad():
            return torch.add(x, network.beside(generator.module.eval(), seen).tanh(), alpha=self.eps)
