"""Methods that add a penalty to the loss, and keep no state but their weight average."""

import functools
from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.stock import kernels, noise
from benchmarks.stock.methods.base import EPS, Batch, CrossEntropy, Keeping, Loss, Setup, compiled, drawing
from benchmarks.stock.methods.one_step import Fgsm, FgsmBr, FgsmRs
from benchmarks.stock.network import Output, input_gradient


def _correct(logits: Tensor, y: Tensor) -> Tensor:
    return (logits.argmax(1) == y).sum(dtype=torch.float64)


def _mean_where(values: Tensor, chosen: Tensor) -> Tensor:
    return (values * chosen).sum() / chosen.sum().clamp_min(1)


class Law(FgsmBr):
    criterion, averaging = CrossEntropy(0.7), "auto-ema"

    def attack_objective(self, logits: Tensor, y: Tensor) -> Tensor:
        # The authors' code applies the softmax twice.
        return F.cross_entropy(logits.softmax(1), y)

    @compiled
    def training_loss(self, point: Tensor, x: Tensor, y: Tensor) -> Loss:
        (z_ref, h_ref), (z, h) = self.network(x, point)
        ratio = kernels.authors_ratio(z, z_ref, h, h_ref, point, x)
        return Loss(self.criterion(z, y) + 12 * ratio, _correct(z, y) < 0.82 * _correct(z_ref, y))


class LawPaper(Keeping):
    start_kind, start_scale, averaging = "bernoulli", EPS / 2, "auto-ema"

    def fit(self, point: Tensor, start: Tensor, before: Output, x: Tensor, y: Tensor) -> Loss:
        (z_ref, h_ref), ((z, h),) = before, self.network(point)
        ratio = kernels.paper_ratio(z, z_ref, h, h_ref, point, start)
        return Loss(self.criterion(z, y) + 14 * ratio, _correct(z, y) <= 0.75 * _correct(z_ref, y))


class GradAlign(Fgsm):
    """Compiled, the double backward is one ordinary backward through a traced gradient."""

    def loss(self, batch: Batch) -> Loss:
        point, gradient, _ = self.attack(batch)
        return self._aligned_loss(point, gradient, self._draw_neighbour(batch.x), batch.y)

    @drawing
    def _draw_neighbour(self, x: Tensor) -> Tensor:
        return noise.around(x, EPS, box=False)

    @compiled
    def _aligned_loss(self, point: Tensor, first: Tensor, neighbour: Tensor, y: Tensor) -> Loss:
        second, _ = input_gradient(
            self.network, lambda z: self.criterion(z, y), neighbour, differentiable=True
        )
        lengths = torch.linalg.vector_norm(first, dim=(1, 2, 3)) * torch.linalg.vector_norm(
            second, dim=(1, 2, 3)
        )
        counted = lengths > 0
        cosines = (first * second).sum((1, 2, 3)) / lengths.where(counted, 1)
        return Loss(self.criterion(self.network.logits(point), y) + 0.2 * _mean_where(1 - cosines, counted))


class Guided(FgsmBr):
    """Fits the clean image. Every second attack climbs the penalty too."""

    attacks_in_eval, period = True, 2

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.weight = setup.example.new_zeros(())

    @abstractmethod
    def penalty(self, logits: Tensor, clean: Tensor) -> Tensor: ...

    def loss(self, batch: Batch) -> Loss:
        self.frozen.refresh()
        return self._attack_and_fit(self.start(batch), batch.x, batch.y, not batch.opens_period)

    @compiled
    def _attack_and_fit(self, start: Tensor, x: Tensor, y: Tensor, guides: bool) -> Loss:
        """In one piece, so that the compiler joins the two training passes' weight gradients."""
        clean = self.network.logits(x)
        objective = functools.partial(self._guided_objective, clean.detach() if guides else None, y)
        point = self.stepped(start, input_gradient(self.frozen.network, objective, start)[0], x)
        return Loss(self.criterion(clean, y) + self.weight * self.penalty(self.network.logits(point), clean))

    def _guided_objective(self, clean: Tensor | None, y: Tensor, logits: Tensor) -> Tensor:
        value = self.criterion(logits, y)
        return value if clean is None else value + self.weight * self.penalty(logits, clean)


class Gat(Guided):
    def begin_epoch(self, epoch: int, epochs: int) -> None:
        self.weight.fill_(40 if epoch > 0.85 * epochs else 10)

    def penalty(self, logits: Tensor, clean: Tensor) -> Tensor:
        return (logits.softmax(1) - clean.softmax(1)).square().sum() / len(logits)


class Nuat(Guided):
    def begin_epoch(self, epoch: int, epochs: int) -> None:
        self.weight.fill_(4.5 * min(epoch / (0.9 * epochs), 1))

    def penalty(self, logits: Tensor, clean: Tensor) -> Tensor:
        """The nuclear norm by Newton-Schulz rounds, since an SVD cannot be captured."""
        gap = logits - clean if len(logits) >= logits.shape[1] else (logits - clean).T
        polar = gap.detach() / (torch.linalg.vector_norm(gap.detach()) + 1e-12)
        for _ in range(25):
            polar = polar.addmm(polar, polar.T @ polar, beta=1.5, alpha=-0.5)
        return (polar * gap).sum() / len(logits)


class Elle(Fgsm):
    # A step of eps from the clean image cannot leave the ball.
    projects, boxes = False, False

    def loss(self, batch: Batch) -> Loss:
        return self._linear_loss(self.attack(batch).point, *self._draw_lines(batch.x), batch.y)

    @drawing
    def _draw_lines(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Two ends and a point between them for each sample, and how far along that point lies."""
        a, b = noise.around(x, EPS, box=False), noise.around(x, EPS, box=False)
        along = noise.shares(x, len(x))
        return torch.cat((a, b, a.lerp(b, along.view(-1, 1, 1, 1)))), along

    @compiled
    def _linear_loss(self, point: Tensor, lines: Tensor, along: Tensor, y: Tensor) -> Loss:
        (on_lines, _), (logits, _) = self.network(lines, point)
        at_a, at_b, between = F.cross_entropy(on_lines, y.repeat(3), reduction="none").chunk(3)
        return Loss(self.criterion(logits, y) + 1000 * F.mse_loss(between, at_a.lerp(at_b, along)))


class Aaer(FgsmRs):
    def loss(self, batch: Batch) -> Loss:
        point, _, logits = self.attack(batch)
        return self._abnormal_loss(point, logits, batch.y)

    @compiled
    def _abnormal_loss(self, point: Tensor, before: Tensor, y: Tensor) -> Loss:
        logits = self.network.logits(point)
        losses = F.cross_entropy(logits, y, reduction="none")
        drop = F.cross_entropy(before, y, reduction="none") - losses.detach()
        abnormal, variation = drop > 0, (logits - before).square().sum(1)
        excess = (_mean_where(variation, abnormal) - _mean_where(variation.detach(), ~abnormal)).relu()
        share = abnormal.to(drop.dtype).mean() * ~abnormal.all()
        return Loss(losses.mean() + share * (2.5 * _mean_where(drop, abnormal) + 1.5 * excess))
