"""LIET: starts from the label information that the network reads in a blank image, with either sign."""

import dataclasses

import torch
from torch import Tensor

from fastcore_at.methods.batch import Batch, Clock, known
from fastcore_at.methods.network import Network
from fastcore_at.methods.sources import OWN_START, FastAtProtocol
from fastcore_at.methods.state import State, Task, read_images
from fastcore_at.options import Count


class Liet(FastAtProtocol):
    summary = "Class patterns from grey images as the start, random soft labels and a Jensen-Shannon penalty"
    paper = (
        "Pan et al., Mitigating Catastrophic Overfitting in Fast Adversarial Training via Label "
        "Information Elimination, 2025"
    )
    guesses = (
        f"{FastAtProtocol.guesses} Above eps 8/255 its noise doubles and its step is not projected. "
        "The weight's ramp, given for 100 epochs, stretches with the run."
    )
    presets = {"cifar100": {"smoothing": 0.8, "regularizer_weight": 200.0}}
    fixed = (*OWN_START, "project")

    smoothing = 0.6
    uniform_smoothing = 0.0
    attack_loss = "smoothed"
    regularizer = "jensen-shannon"
    reference = "start"
    refresh_every: Count = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps > 8 / 255:
            object.__setattr__(self, "init_scale", 2.0)
            object.__setattr__(self, "project", False)

    def create_state(self, task: Task) -> State:
        return {"patterns": task.images(task.classes)}

    def program(self, clock: Clock[int]) -> str:
        return "refresh" if clock.batch % self.refresh_every == 0 else "main"

    def weight(self, batch: Batch) -> Tensor:
        share = (batch.clock.epoch + 1).to(batch.x.dtype) / known(batch.clock.epochs, "epochs")
        return share * super().weight(batch)

    def cross_entropy(self, logits: Tensor, batch: Batch) -> Tensor:
        """The wrong classes share their part of the target at random."""
        confidence, true = self.confidence(logits.shape[1]), batch.targets(logits)
        shares = batch.noise.uniform(logits, *logits.shape) * (1 - true)
        targets = torch.lerp(shares / shares.sum(1, keepdim=True), true, confidence)
        return (logits.log_softmax(1) * targets).sum() / -len(logits)

    def start(self, network: Network, batch: Batch) -> Tensor:
        x, noise, patterns = batch.x, batch.noise, batch.state["patterns"]
        if batch.program == "refresh":
            classes = torch.arange(len(patterns), device=x.device)
            # In the batch's memory format, which is one that the model takes.
            blanks = torch.cat([torch.full_like(x[:1], 0.5)] * len(patterns))
            grey = dataclasses.replace(batch, x=blanks, y=classes, mixture=None)
            slope, _ = network.gradient(lambda out: self.cross_entropy(out.logits, grey), grey.x, mode="eval")
            torch.mul(batch.whole.mean(slope).sign(), self.eps, out=patterns)
        share, coin = noise.uniform(x, 2)
        blank = torch.zeros_like(x)
        replaced = noise.around(blank + 0.5, "uniform", 0.5) < 0.1 + 0.4 * share
        random = noise.around(blank, "uniform", self.init_scale * self.eps, box=False)
        start = torch.addcmul(
            x, torch.where(replaced, random, read_images(patterns, batch.y)), (coin - 0.5).sign()
        )
        return start.clamp_(0, 1) if self.box else start
