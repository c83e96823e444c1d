"""LAS and its relatives, as released. The attack is a masked loop: every sample runs every step."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.stock import kernels, noise
from benchmarks.stock.kernels import RATE, WEIGHT_DECAY
from benchmarks.stock.methods.base import EPS, Batch, CrossEntropy, Loss, Setup, compiled, drawing
from benchmarks.stock.methods.multi_step import Examples, MultiStep, Trades, Trainee, per_sample
from benchmarks.stock.network import Classifier, Frozen


def _normalized_convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        first = _normalized_convolution(inputs, outputs, 3, stride)
        self.branch = nn.Sequential(*first, nn.ReLU(True), *_normalized_convolution(outputs, outputs, 3))
        self.shortcut = nn.Sequential(*(_normalized_convolution(inputs, outputs, 1, 2) if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def _resnet(channels: int, widths: Sequence[int], depth: int, outputs: int) -> nn.Sequential:
    layers, inputs = [*_normalized_convolution(channels, widths[0], 3), nn.ReLU(True)], widths[0]
    for width in widths:
        for _ in range(depth):
            layers.append(_Block(inputs, width, 1 if width == inputs else 2))
            inputs = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, outputs))


class Actions(NamedTuple):
    choices: Tensor
    """A column for each head."""
    eps: Tensor
    sizes: Tensor
    """A row for each step of the loop, which is 0 for the samples that have stopped."""
    kl_weight: float | Tensor


class Uniform(MultiStep):
    """Each sample draws its own attack."""

    heads: tuple[range, ...] = (range(3, 16), range(3, 15), range(1, 6))
    """Eps, steps, step size and perhaps TRADES's weight. Lengths are in 255ths."""
    criterion = CrossEntropy(0.7)
    clips = False
    """Whether the target trains on perturbations clipped to the nominal eps."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.head_sizes = tuple(len(head) for head in self.heads)
        self._lowest = tuple(head[0] for head in self.heads)
        self.steps = self.heads[1][-1]

    def scores(self, batch: Batch) -> Tensor:
        return batch.x.new_zeros(len(batch.x), sum(self.head_sizes))

    @drawing
    def draw(self, scores: Tensor) -> Actions:
        noisy = scores - (-noise.shares(scores, *scores.shape).log()).log()
        choices = [head.argmax(1) for head in noisy.split(self.head_sizes, 1)]
        values = [(choices[head] + lowest).to(scores.dtype) for head, lowest in enumerate(self._lowest)]
        live = torch.arange(self.steps, device=scores.device)[:, None] < values[1]
        eps, sizes = per_sample(values[0] / 255), per_sample(live * values[2] / 255)
        return Actions(torch.stack(choices, 1), eps, sizes, values[3] if len(values) > 3 else self.kl_weight)

    def masked_attack(self, batch: Batch, actions: Actions) -> Examples:
        point, target = self.start(batch), self.target(batch)
        for size in actions.sizes.unbind():
            point = self._own_step(point, self.slope(point, target)[0], batch.x, size, actions.eps)
        return Examples(point, batch.x, batch.y, self.criterion, actions.kl_weight)

    @compiled
    def _own_step(self, point: Tensor, gradient: Tensor, x: Tensor, size: Tensor, eps: Tensor) -> Tensor:
        return kernels.sign_step(point, gradient, x, size, eps)

    @compiled
    def _clip(self, point: Tensor, x: Tensor) -> Tensor:
        return point.clamp(x - EPS, x + EPS)

    def loss(self, batch: Batch) -> Loss:
        self.frozen.refresh()
        examples = self.masked_attack(batch, self.draw(self.scores(batch)))
        if self.clips:
            examples = examples._replace(point=self._clip(examples.point, batch.x))
        return Loss(self.trainee.loss(self.loss_of, examples))


class Learned(Uniform):
    """A second network scores the attacks. REINFORCE trains it at the first batch of each period."""

    period, momentum = 20, 0.0
    widths: tuple[int, ...] = (64, 128, 256, 512)
    depth = 2

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        example = setup.example
        self.strategy = _resnet(example.shape[1], self.widths, self.depth, sum(self.head_sizes)).to(example)
        if not example.is_contiguous():
            self.strategy.to(memory_format=torch.channels_last)
        self._policy = Classifier(self.strategy, self.network.autocasts)
        self._fixed_policy = Frozen(self._policy)
        self._fixed_policy.network.eval()
        self._parameters, decay = list(self.strategy.parameters()), WEIGHT_DECAY if self.momentum else 0
        self._optimizer = torch.optim.SGD(
            self._parameters, 1e-4, self.momentum, weight_decay=decay, fused=setup.fused or None
        )

    def scores(self, batch: Batch) -> Tensor:
        if batch.opens_period:
            self.strategy_step(batch)
        return self.logits(self._fixed_policy.network, batch.x)

    def strategy_step(self, batch: Batch) -> None:
        self.reinforce(batch, batch)

    def reinforce(self, attacked: Batch, scored: Batch) -> None:
        scores = self._live_scores(attacked.x)
        actions = self.draw(scores.detach())
        reward = self.reward(self.masked_attack(attacked, actions), scored)
        self._surrogate(scores, actions.choices, reward).backward()
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._fixed_policy.refresh()

    @abstractmethod
    def reward(self, examples: Examples, scored: Batch) -> Tensor: ...

    def strength(self, examples: Examples) -> Tensor:
        return F.cross_entropy(self.logits(self.frozen.network, examples.point), examples.y).clamp_max(10)

    @compiled
    def _live_scores(self, x: Tensor) -> Tensor:
        return self._policy.logits(x)

    @compiled
    def _surrogate(self, scores: Tensor, choices: Tensor, reward: Tensor) -> Tensor:
        heads = enumerate(scores.split(self.head_sizes, 1))
        return reward * torch.stack([F.cross_entropy(head, choices[:, i]) for i, head in heads]).sum()


class AdvHp(Learned):
    def reward(self, examples: Examples, scored: Batch) -> Tensor:
        return self.strength(examples)


class LookingAhead(Learned):
    """Keeps a copy of the target, to see what an update on the attack's examples would do."""

    ahead_criterion = CrossEntropy(0.7)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._trial = Trainee(copy.deepcopy(self.network), self.current_gamma)
        self._trial_weights: list[Tensor] = list(self._trial.network.parameters())
        self.ahead = Frozen(self._trial.network)
        # A list for each type, or the copy would be a launch for each tensor.
        ours, theirs = (list(net.state_dict().values()) for net in (self._trial.network, self.network))
        self._copies = [
            ([t for t in ours if t.dtype == dtype], [t for t in theirs if t.dtype == dtype])
            for dtype in {tensor.dtype for tensor in ours}
        ]

    def look_ahead(self, examples: Examples) -> Tensor:
        """Leaves the updated weights in `ahead`, and returns the loss that they came from."""
        for copies, sources in self._copies:
            torch._foreach_copy_(copies, sources)
        loss = self._trial.loss(self.loss_of, examples._replace(criterion=self.ahead_criterion))
        gradients = torch.autograd.grad(loss, self._trial_weights)
        with torch.no_grad():
            torch._foreach_mul_(self._trial_weights, 1 - RATE * WEIGHT_DECAY)
            torch._foreach_add_(self._trial_weights, gradients, alpha=-RATE)
        self._trial.restore()
        self.ahead.refresh()
        return loss.detach()

    def accuracy_ahead(self, images: Tensor, y: Tensor) -> Tensor:
        return (self.logits(self.ahead.network.eval(), images).argmax(1) == y).to(images.dtype).mean()


class Ohl(LookingAhead):
    """Rewarded for the accuracy on one half of the batch, after an update on the other."""

    def strategy_step(self, batch: Batch) -> None:
        halves = zip(batch.x.chunk(2), batch.y.chunk(2), strict=True)
        self.reinforce(*(batch._replace(x=x, y=y) for x, y in halves))

    def reward(self, examples: Examples, scored: Batch) -> Tensor:
        self.look_ahead(examples)
        return self.accuracy_ahead(scored.x, scored.y)


class LasAt(LookingAhead):
    alpha, beta = 4, 2

    def first_reward(self, examples: Examples, training_loss: Tensor) -> Tensor:
        return self.strength(examples)

    def reward(self, examples: Examples, scored: Batch) -> Tensor:
        x, y, strength = scored.x, scored.y, self.first_reward(examples, self.look_ahead(examples))
        self.ahead.network.train()
        (first, first_losses), (second, second_losses) = self._restart(x, y), self._restart(x, y)
        robust = self.accuracy_ahead(second.where(per_sample(second_losses >= first_losses), first), y)
        return strength + self.alpha * robust + self.beta * self.accuracy_ahead(x, y)

    def _restart(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """PGD-10 on the copy, and each sample's loss after it."""
        point = self._draw_restart(x)
        for _ in range(10):
            leaf = point.detach().requires_grad_()
            value, logits = self._pass_ahead(leaf, y)
            point = self._step_if_right(point, torch.autograd.grad(value, leaf)[0], logits, x, y)
        return point, F.cross_entropy(self.logits(self.ahead.network, point), y, reduction="none")

    @drawing
    def _draw_restart(self, x: Tensor) -> Tensor:
        return noise.around(x, EPS)

    @compiled
    def _pass_ahead(self, point: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.ahead.network.logits(point)
        return F.cross_entropy(logits, y), logits.detach()

    @compiled
    def _step_if_right(self, point: Tensor, gradient: Tensor, logits: Tensor, x: Tensor, y: Tensor) -> Tensor:
        moved = kernels.sign_step(point, gradient, x, EPS / 4, EPS)
        return moved.where(per_sample(logits.argmax(1) == y), point)


class LasAwp(LasAt):
    heads = (range(7, 16), range(8, 17), range(2, 6))
    period, alpha, beta = 1, 1, 1
    criterion, gamma, clips = CrossEntropy(), 0.01, True


class LasTrades(LasAt, Trades):
    heads = (range(5, 10), range(7, 15), range(2, 5), range(5, 10))
    period, alpha, beta, momentum = 1, 8, 4, 0.9
    criterion = ahead_criterion = CrossEntropy()
    start_scale = 0.001

    def first_reward(self, examples: Examples, training_loss: Tensor) -> Tensor:
        return training_loss.clamp_max(20)
