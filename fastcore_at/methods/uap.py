"""Universal perturbations as starts: one for all (UAP), one a class (CUAP) or one a cluster (FUAP)."""

import torch
from torch import Tensor, nn

from fastcore_at.errors import InputError
from fastcore_at.kernels import project
from fastcore_at.kernels.layout import per_sample
from fastcore_at.methods.attacked import Attack
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.network import Network
from fastcore_at.methods.pgi import batch_normalized
from fastcore_at.methods.sources import OWN_START, FastAtProtocol
from fastcore_at.methods.state import State, Task, read_images
from fastcore_at.options import Count, NonNegative, Positive


class Uap(FastAtProtocol):
    summary = "FGSM-UAP: one shared pattern is the start, with a penalty on the logits' change"
    paper = (
        "Pan et al., Adversarial Initialization with Universal Adversarial Perturbation: A New Approach to "
        "Fast Adversarial Training, 2024"
    )
    guesses = f"{FastAtProtocol.guesses} The patterns' bound, 10/255 there, scales with eps."
    fixed = OWN_START

    attack_loss = "smoothed"
    regularizer = "logit-mse"
    reference = "start"
    pattern_scale: NonNegative = 1.25
    pattern_momentum: NonNegative = 0.3

    def slot_count(self, task: Task) -> int:
        return 1

    def assign(self, network: Network, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each sample's slot, and the point that its pattern is added to."""
        return torch.zeros_like(batch.y), batch.x

    def create_state(self, task: Task) -> State:
        blank = task.images(self.slot_count(task))
        return {
            "patterns": task.noise.around(blank, "bernoulli", self.pattern_scale * self.eps, False),
            "momenta": blank,
        }

    def attack(self, network: Network, batch: Batch) -> Attack:
        patterns, momenta = batch.state["patterns"], batch.state["momenta"]
        slots, base = self.assign(network, batch)
        start = project(base + read_images(patterns, slots), batch.x, self.eps, box=self.box)
        attack = self.attack_from(network, batch, start)

        # A product, not a scatter: atomic adds would not repeat from run to run.
        members = (torch.arange(len(patterns), device=slots.device)[:, None] == slots).to(start.dtype)
        counts = batch.whole.sum(members.sum(1, keepdim=True))
        gradients = batch_normalized(attack.gradient, batch).movedim(1, -1).flatten(1)
        means = batch.whole.sum(members / counts.clamp_min(1) @ gradients)
        present = per_sample(counts > 0, patterns)
        moved = torch.add(
            means.view_as(momenta.movedim(1, -1)).movedim(-1, 1), momenta, alpha=self.pattern_momentum
        )
        torch.where(present, moved, momenta, out=momenta)
        radius = self.pattern_scale * self.eps
        patterns.add_(momenta.sign() * present, alpha=radius).clamp_(-radius, radius)
        return attack


class Cuap(Uap):
    summary = "FGSM-CUAP: as uap, with one pattern for each class"

    def slot_count(self, task: Task) -> int:
        return task.classes

    def assign(self, network: Network, batch: Batch) -> tuple[Tensor, Tensor]:
        return batch.y, batch.x


class Fuap(Uap):
    summary = "FGSM-FUAP: as uap, with a pattern for each cluster that a small head finds in the features"
    guesses = f"{Uap.guesses} The head has one output a class, where the Tiny ImageNet settings give it 300."
    presets = {"cifar100": {"slots": 200}, "tiny-imagenet": {"slots": 200}}

    slots: Count = 50
    head_lr: Positive = 1e-3

    def passes(self) -> tuple[int, int, int]:
        forward, to_input, to_weights = super().passes()
        return forward + 1, to_input, to_weights

    def slot_count(self, task: Task) -> int:
        return self.slots

    def create_state(self, task: Task) -> State:
        if task.features is None:
            raise InputError("fuap needs the model's features. Name their module with features=NAME.")
        head = nn.Sequential(
            nn.Linear(task.features, self.slots), nn.ReLU(), nn.Linear(self.slots, task.classes)
        )
        return super().create_state(task) | {"head": task.learner(head, self.head_lr)}

    def assign(self, network: Network, batch: Batch) -> tuple[Tensor, Tensor]:
        head, noisy = batch.state["head"], batch.noise.around(batch.x, "uniform", self.eps)
        scores = head.module[0](network.constant(noisy).features)
        head.step(torch.autograd.grad(self.cross_entropy(head.module[1:](scores), batch), head.parameters))
        return scores.argmax(1), noisy
