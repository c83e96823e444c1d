"""LAS: a second network chooses each sample's attack, and learns by REINFORCE from a look-ahead."""

import dataclasses
import re
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fastcore_at.attacks.multistep import Mode, away_from, climb, toward_runner_up
from fastcore_at.attacks.sorted import Plan, sorted_climb
from fastcore_at.errors import InputError
from fastcore_at.kernels import project
from fastcore_at.kernels.layout import per_sample
from fastcore_at.methods.base import Outcome, Settings
from fastcore_at.methods.batch import Batch, Clock, Review
from fastcore_at.methods.learners import SgdLearner
from fastcore_at.methods.multistep import OWN_STEPS, Examples, MultiStep
from fastcore_at.methods.network import Network
from fastcore_at.methods.state import State, Task
from fastcore_at.methods.strategy import Choice, Head, Heads
from fastcore_at.models import build_model
from fastcore_at.options import Count, NonNegative, Positive, Share, Whole

AHEAD_ATTACK = ("ahead_attack", "ahead_restarts", "ahead_freezes", "ahead_mode")
LOOK_AHEAD = ("ahead_score", "ahead_smoothing", *AHEAD_ATTACK)
LEARNING = (
    *("estimator", "strategy_model", "strategy_every", "strategy_lr", "strategy_lr_follows"),
    *("strategy_momentum", "strength_weight", "strength_cap", "robust_weight", "clean_weight", *LOOK_AHEAD),
)

PAPER: Settings = {
    "eps_range": (3, 15),
    "steps_range": (3, 15),
    "step_range": (1, 6),
    "clip_to_eps": False,
    "strategy_every": 40,
    "strategy_lr": 1e-3,
    "strategy_lr_follows": True,
    "strategy_momentum": 0.9,
    "strength_cap": 0.0,
    "robust_weight": 2.0,
    "clean_weight": 4.0,
    "ahead_score": "loss",
    "smoothing": 0.0,
    "ahead_smoothing": None,
    "ahead_restarts": 1,
    "ahead_freezes": False,
    "ahead_mode": "eval",
}

_SHOWN_IMAGES = 4
_STRATEGY_DECAY, _STRATEGY_CLIP = 5e-4, 1.0
# The least share of the newest look-ahead in the centered estimator's baseline.
_BASELINE_BLEND = 0.1


class Las(MultiStep):
    """Wraps a multi-step method, as in `class Mine(Las, Mart)`: that gives the start, targets and loss."""

    paper = "Jia et al., LAS-AT: Adversarial Training with Learnable Attack Strategy, 2022"
    guesses = (
        "The defaults are the released code's; las_preset=paper follows the supplement, and guesses what it "
        "leaves out. Which settings made the paper's tables is not known. The heads read globally pooled "
        "features at every image size."
    )
    # The look-ahead scores against single labels.
    fixed: ClassVar[tuple[str, ...]] = (*OWN_STEPS, "mix")

    las_preset: Literal["code", "paper"] = "code"
    eps_range: tuple[Whole, ...] = (3, 15)
    """In eighths of eps, as `step_range` is. Ranges include both ends."""
    steps_range: tuple[Count, ...] = (3, 14)
    step_range: tuple[Whole, ...] = (1, 5)
    clip_to_eps: bool = False
    """Whether the examples that are trained on are brought back within eps."""

    policy: Literal["learned", "uniform"] = "learned"
    estimator: Literal["published", "centered"] = "published"
    strategy_model: str = "resnet18"
    strategy_every: Count = 20
    strategy_lr: Positive = 1e-4
    strategy_lr_follows: bool = False
    """Whether it falls in proportion when the classifier's rate does."""
    strategy_momentum: Share = 0.0

    strength_weight: NonNegative = 1.0
    strength_cap: NonNegative = 10.0
    robust_weight: NonNegative = 4.0
    clean_weight: NonNegative = 2.0
    ahead_score: Literal["accuracy", "loss"] = "accuracy"
    ahead_smoothing: Share | None = None
    """None stands for `smoothing`."""
    ahead_attack: str = "pgd-10"
    ahead_restarts: Count = 2
    ahead_freezes: bool = True
    ahead_mode: Mode = "train"

    @classmethod
    def implied(cls, given: Settings) -> Settings:
        return PAPER if given.get("las_preset") == "paper" else {}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.heads()
        if not re.fullmatch(r"(pgd|cw)-[1-9]\d*", self.ahead_attack):
            raise InputError(f"ahead_attack must be pgd-N or cw-N, such as cw-20, not {self.ahead_attack!r}.")
        if self.policy == "uniform":
            self.refuse_unused("policy=learned", *LEARNING)
        if not self.robust_weight:
            self.refuse_unused("robust_weight", *AHEAD_ATTACK)
        if not self._looks_ahead():
            self.refuse_unused("robust_weight or clean_weight", *LOOK_AHEAD)
        if not self.strength_weight:
            self.refuse_unused("strength_weight", "strength_cap")
        if not (self.strength_weight or self._looks_ahead()):
            raise InputError(
                "The strategy has no reward: set strength_weight, robust_weight or clean_weight."
            )

    def _looks_ahead(self) -> bool:
        return bool(self.robust_weight or self.clean_weight)

    def units(self) -> dict[str, float]:
        """Each head's name and unit. The option NAME_range bounds it."""
        return {"eps": self.eps / 8, "steps": 1, "step": self.eps / 8}

    def heads(self) -> Heads:
        heads = {}
        for name, unit in self.units().items():
            ends = getattr(self, f"{name}_range")
            if len(ends) != 2 or ends[0] > ends[1]:
                raise InputError(f"{name}_range must be the lowest and the highest value, such as 3,15.")
            heads[name] = Head(ends[0], ends[1], unit)
        return Heads(heads)

    def mean_steps(self) -> int:
        return -(-sum(self.steps_range) // 2)

    def create_state(self, task: Task) -> State:
        heads = self.heads()
        state = super().create_state(task) | heads.tallies(task)
        if self.policy == "uniform":
            return state
        module = task.placed(build_model(self.strategy_model, heads.width, task.shape[0]))
        for weight in (parameter for parameter in module.parameters() if parameter.ndim == 4):
            weight.data = weight.detach().contiguous(memory_format=torch.channels_last)
        decay = _STRATEGY_DECAY if self.strategy_momentum else 0.0
        state["strategy"] = SgdLearner(
            module, self.strategy_lr, decay, task.whole, self.strategy_momentum, _STRATEGY_CLIP
        )
        counters = {name: task.zeros() for name in ("peak_rate", "baseline", "strategy_steps")}
        return state | counters | {"rewards": task.zeros(2).double()}

    def program(self, clock: Clock[int]) -> str:
        return "strategy" if self.policy == "learned" and clock.batches % self.strategy_every == 0 else "main"

    def loss(self, network: Network, batch: Batch) -> Outcome:
        if batch.program == "strategy":
            self._improve_strategy(network, batch)
        return super().loss(network, batch)

    def attack(self, network: Network, batch: Batch) -> Examples:
        choice = self._choose(network, batch)
        self.heads().tally(choice, batch)
        examples = self._carry_out(network, batch, choice)
        if not self.clip_to_eps:
            return examples
        return dataclasses.replace(examples, point=project(examples.point, batch.x, self.eps, self.norm))

    def _choose(self, network: Network, batch: Batch, learning: bool = False) -> Choice:
        heads = self.heads()
        if self.policy == "uniform":
            return heads.draw(batch.x.new_zeros(len(batch.x), heads.width), batch.noise)
        with torch.set_grad_enabled(learning):
            module = batch.state["strategy"].module.train(learning)
            return heads.draw(network.beside(module, batch.x), batch.noise)

    def _carry_out(self, network: Network, batch: Batch, choice: Choice) -> Examples:
        values, (fewest, most) = choice.values, self.steps_range
        plan = Plan(values["eps"], values["step"], values["steps"], fewest, most)
        targets, start = self.targets(network, batch), self.start(batch)
        return Examples(*sorted_climb(network, self.threat, targets, batch.x, start, plan), values.get("kl"))

    def divide(self, batch: Batch) -> tuple[Batch, Batch]:
        """The samples that a strategy step attacks and looks ahead on, and those that judge the result."""
        return batch, batch

    def strengths(self, network: Network, batch: Batch, examples: Examples) -> Tensor:
        """L1, for each sample."""
        return batch.losses(network.constant(examples.point, mode="eval").logits)

    def _improve_strategy(self, network: Network, batch: Batch) -> None:
        tried, judged = self.divide(batch)
        choice = self._choose(network, tried, learning=True)
        examples, zeros = self._carry_out(network, tried, choice), tried.x.new_zeros(len(tried.x))
        strengths = self.strengths(network, tried, examples) if self.strength_weight else zeros
        foresight = self._look_ahead(network, tried, judged, examples) if self._looks_ahead() else zeros[0]
        advantages = self._advantages(strengths, foresight, batch)
        # Differentiated at the size of a cross-entropy, since that is what fp16's loss scale is tuned to.
        size = advantages.abs().amax().clamp_min(1)
        loss = -(advantages / size * choice.log_probability()).mean()
        learner, level = batch.state["strategy"], None
        if self.strategy_lr_follows:
            level = network.rate() / batch.state["peak_rate"].clamp_(min=network.rate()).clamp_min(1e-30)
        learner.step(torch._foreach_mul(network.gradients(loss, learner.parameters), size), level)

    def _advantages(self, strengths: Tensor, foresight: Tensor, batch: Batch) -> Tensor:
        """What each sample's choice is credited with."""
        cap, state = self.strength_cap or torch.inf, batch.state
        strength, foresight = batch.whole.mean(strengths.mean()), batch.whole.mean(foresight)
        reward = self.strength_weight * strength.clamp(max=cap) + foresight
        state["rewards"].add_(torch.stack((reward, torch.ones_like(reward))))
        seen = state["strategy_steps"].add_(1)
        if self.estimator == "published":
            return reward
        # The look-ahead depends on every choice at once, so only its running mean can be taken off.
        own, surprise = strengths.clamp(max=cap), foresight - state["baseline"]
        state["baseline"].addcmul_(surprise, seen.reciprocal().clamp_(min=_BASELINE_BLEND))
        return self.strength_weight * (own - batch.whole.mean(own.mean())) + surprise * (seen > 1)

    def _look_ahead(self, network: Network, tried: Batch, judged: Batch, examples: Examples) -> Tensor:
        """Alpha L2 + beta L3: how the classifier would do after one step on `examples`."""
        smoothing = self.smoothing if self.ahead_smoothing is None else self.ahead_smoothing
        learner = dataclasses.replace(self, smoothing=smoothing)
        total = tried.x.new_zeros(())
        with network.ahead(lambda: learner.fit(network, tried.rehearsal(), examples).loss):
            if self.robust_weight:
                attacked = self._fixed_attack(network, judged)
                total = total + self.robust_weight * self._mark(network, judged, attacked)
            if self.clean_weight:
                total = total + self.clean_weight * self._mark(network, judged, judged.x)
        return total

    def _mark(self, network: Network, batch: Batch, images: Tensor) -> Tensor:
        logits = network.constant(images, mode="eval").logits
        if self.ahead_score == "loss":
            return -batch.cross_entropy(logits)
        return (logits.argmax(1) == batch.y).mean(dtype=logits.dtype)

    def _fixed_attack(self, network: Network, batch: Batch) -> Tensor:
        x, (kind, _, steps) = batch.x, self.ahead_attack.partition("-")
        slope = (away_from if kind == "pgd" else toward_runner_up)(batch.labels())
        size = x.new_full((), self.eps / 4)

        def move(point: Tensor, gradient: Tensor, logits: Tensor) -> Tensor:
            moving = size * (logits.argmax(1) == batch.y) if self.ahead_freezes else self.eps / 4
            return self.threat.step(point, gradient, x, moving)

        def search() -> Tensor:
            start = self.threat.start(x, "uniform", batch.noise)
            return climb(network, slope, start, int(steps), move, self.ahead_mode).point

        if self.ahead_restarts == 1:
            return search()
        worst, highest = x, x.new_full((len(x),), -torch.inf)
        for _restart in range(self.ahead_restarts):
            point = search()
            losses = batch.losses(network.constant(point, mode=self.ahead_mode).logits)
            worst, highest = (
                torch.where(per_sample(losses >= highest, x), point, worst),
                highest.maximum(losses),
            )
        return worst

    def close_epoch(self, network: Network, review: Review) -> dict[str, Any]:
        shown = None
        if (batch := next(review.held_out, None)) is not None:
            shown = self._choose(network, batch.part(slice(_SHOWN_IMAGES)))
        log: dict[str, Any] = {"strategy": self.heads().report(review.state, shown)}
        if self.policy == "learned":
            total, count = review.state["rewards"].tolist()
            log["reward"] = total / count if count else None
            review.state["rewards"].zero_()
        return log
