"""Methods that start from patterns which many samples share."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.stock import kernels, noise
from benchmarks.stock.methods.base import EPS, SMOOTHED, Batch, Keeping, Loss, Setup, compiled, drawing
from benchmarks.stock.methods.stored import normalized
from benchmarks.stock.network import Frozen, Output

_RADIUS = 10 / 255


class Uap(Keeping):
    attack_criterion = criterion = SMOOTHED
    averaging = "ema"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._momenta = setup.images(self.slot_count())
        self._patterns = _RADIUS * noise.centred("bernoulli", self._momenta)

    def slot_count(self) -> int:
        return 1

    def assign(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each sample's slot, and the point that its pattern is added to."""
        return torch.zeros_like(batch.y), batch.x

    def start(self, batch: Batch) -> Tensor:
        self._slots, base = self.assign(batch)
        return self._add_patterns(base, self._slots, batch.x)

    @compiled
    def _add_patterns(self, base: Tensor, slots: Tensor, x: Tensor) -> Tensor:
        return kernels.project_linf(base + self._patterns[slots], x, EPS)

    def remember(self, batch: Batch, start: Tensor, gradient: Tensor, point: Tensor) -> None:
        self._move_patterns(self._slots, gradient)

    @compiled
    def _move_patterns(self, slots: Tensor, gradient: Tensor) -> None:
        members = torch.arange(len(self._patterns), device=slots.device)[:, None] == slots
        counts = members.sum(1).view(-1, 1, 1, 1)
        sums = torch.zeros_like(self._momenta).index_add_(0, slots, normalized(gradient))
        present, momenta = counts > 0, (sums / counts.clamp_min(1)).add(self._momenta, alpha=0.3)
        self._momenta.copy_(momenta.where(present, self._momenta))
        self._patterns.add_(momenta.sign() * present, alpha=_RADIUS).clamp_(-_RADIUS, _RADIUS)


class Cuap(Uap):
    def slot_count(self) -> int:
        return self.network.head.out_features

    def assign(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return batch.y, batch.x


class Fuap(Uap):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        last, slots = self.network.head, self.slot_count()
        self.head = nn.ModuleList([nn.Linear(last.in_features, slots), nn.Linear(slots, last.out_features)])
        self._optimizer = setup.adam(self.head)

    def slot_count(self) -> int:
        return 50

    def assign(self, batch: Batch) -> tuple[Tensor, Tensor]:
        noisy = self._draw_start(batch.x, "uniform")
        loss, slots = self._cluster(noisy, batch.y)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return slots, noisy

    @compiled
    def _cluster(self, noisy: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            ((_, features),) = self.network(noisy)
        scores = self.head[0](features)
        return SMOOTHED(self.head[1](scores.relu()), y), scores.argmax(1)


class Liet(Keeping):
    averaging, period = "ema", 20

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._frozen = Frozen(self.network)
        self._frozen.network.eval()
        self._classes = torch.arange(self.network.head.out_features, device=setup.example.device)
        self._patterns, self._weight = setup.images(len(self._classes)), setup.example.new_zeros(())

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        self._weight.fill_(100 * (epoch + 1) / epochs)

    @drawing
    def _draw_targets(self, y: Tensor) -> Tensor:
        true = y[:, None] == self._classes
        shares = noise.shares(self._weight, *true.shape).masked_fill(true, 0)
        return (0.6 * shares / shares.sum(1, keepdim=True)).masked_fill(true, 0.4)

    def targets(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return self._draw_targets(y), self._draw_targets(y)

    def start(self, batch: Batch) -> Tensor:
        if batch.opens_period:
            self._frozen.refresh()
            grey = torch.full_like(self._patterns, 0.5, requires_grad=True)
            (slope,) = torch.autograd.grad(self._grey_loss(grey, self._draw_targets(self._classes)), grey)
            torch.mul(slope.sign(), EPS, out=self._patterns)
        return self._draw_patterned(batch.x, batch.y)

    @compiled
    def _grey_loss(self, grey: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self._frozen.network.logits(grey), targets)

    @drawing
    def _draw_patterned(self, x: Tensor, y: Tensor) -> Tensor:
        share, coin = noise.shares(x, 2)
        replaced = noise.centred("uniform", x) < 2 * (0.1 + 0.4 * share) - 1
        pattern = torch.where(replaced, EPS * noise.centred("uniform", x), self._patterns[y])
        return x.addcmul(pattern, (coin - 0.5).sign()).clamp_(0, 1)

    def fit(self, point: Tensor, start: Tensor, before: Output, x: Tensor, y: Tensor) -> Loss:
        logits = self.network.logits(point)
        log_p, log_q = before[0].log_softmax(1), logits.log_softmax(1)
        middle = torch.logaddexp(log_p, log_q) - math.log(2)
        divergence = (log_p.exp() * (log_p - middle) + log_q.exp() * (log_q - middle)).sum() / (2 * len(x))
        return Loss(self.criterion(logits, y) + self._weight * divergence)
