"""CAT: each batch mixes attacks of every length up to the lesson's, which rises as they are learned."""

from typing import Annotated, Any

import torch
from torch import Tensor

from fastcore_at.attacks.multistep import away_from, climb
from fastcore_at.attacks.sorted import Plan, sorted_climb
from fastcore_at.errors import InputError
from fastcore_at.kernels.layout import per_sample
from fastcore_at.methods.batch import Batch, Review
from fastcore_at.methods.multistep import OWN_STEPS, Examples, MultiStep
from fastcore_at.methods.network import Network
from fastcore_at.methods.state import State, Task
from fastcore_at.options import Count, Rule, Whole

Percentage = Annotated[float, Rule(lambda value: 0 <= value < 100, "a percentage below 100")]

_GREY_LEVELS = 16


class Cat(MultiStep):
    summary = "A curriculum: attacks of 0 to n steps in each batch, with n rising as the hold-out stalls"
    paper = "Cai et al., Curriculum Adversarial Training, 2018"
    guesses = (
        "The parts are attacked together in eval mode, where the code attacks each alone in train mode. "
        "The lesson stops at last_lesson, and is judged on the run's validation images."
    )
    recipe = {
        "epochs": 300,
        "batch_size": 200,
        "optimizer": "adamw",
        "lr": 1e-4,
        "weight_decay": 0.0,
        "milestones": (),
    }
    presets = {"svhn": {"eps": 0.047}, "mnist": {"last_lesson": 40}}
    fixed = OWN_STEPS

    first_lesson: Whole = 0
    last_lesson: Count = 7
    patience: Whole = 10
    """Epochs with no new best before the next lesson."""
    pass_mark: Percentage = 90.0
    """The training accuracy that the next lesson needs too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.first_lesson > self.last_lesson:
            raise InputError(f"first_lesson must be at most last_lesson, which is {self.last_lesson}.")

    def mean_steps(self) -> int:
        return -(-self.last_lesson // 2)

    def create_state(self, task: Task) -> State:
        return {
            "lesson": task.zeros().long() + self.first_lesson,
            "best": task.zeros().double() - 1,
            "stale": task.zeros().long(),
        }

    def attack(self, network: Network, batch: Batch) -> Examples:
        x, lesson = batch.x, batch.state["lesson"]
        share = torch.full_like(lesson, len(x)) // (lesson + 1)
        part = torch.arange(len(x), device=x.device) // share.clamp_min(1)
        steps = torch.where(share > 0, part.minimum(lesson), lesson)
        start = torch.where(per_sample(steps > 0, x), self.start(batch), x)
        lengths = torch.arange(1, self.last_lesson + 1, device=x.device, dtype=x.dtype)
        sizes = 2 * self.eps / lengths * (1 + batch.noise.uniform(x, self.last_lesson) * (10 / lengths - 1))
        size = sizes.index_select(0, (steps - 1).clamp_min(0))
        plan = Plan(torch.full_like(size, self.eps), size, steps, 0, self.last_lesson)
        return Examples(*sorted_climb(network, self.threat, batch.labels(), x, start, plan))

    def close_epoch(self, network: Network, review: Review) -> dict[str, Any]:
        lesson, best, stale = (review.state[name] for name in ("lesson", "best", "stale"))
        marks = [self._examine(network, batch, int(lesson)) for batch in review.held_out]
        if not marks:
            raise InputError("cat needs held-out images to judge its lesson. Pass batches to close_epoch.")
        log = {"lesson": int(lesson), "lesson_accuracy": 100 * float(torch.cat(marks).double().mean())}
        stale.add_(1)
        if log["lesson_accuracy"] > best:
            best.fill_(log["lesson_accuracy"])
            stale.zero_()
            review.keep()
        if stale >= self.patience and review.means["accuracy"] > self.pass_mark and lesson < self.last_lesson:
            review.revert()
            lesson.add_(1)
            best.fill_(-1)
        return log

    def _examine(self, network: Network, batch: Batch, steps: int) -> Tensor:
        """Which samples withstand the lesson's attack, once it is quantised."""
        point = batch.x

        def move(point: Tensor, gradient: Tensor, _: Tensor) -> Tensor:
            return self.threat.step(point, gradient, batch.x, 2 * self.eps / steps)

        if steps:
            point, _ = climb(network, away_from(batch.labels()), self.start(batch), steps, move, "eval")
        quantised = (point * (_GREY_LEVELS - 1)).round() / (_GREY_LEVELS - 1)
        return network.constant(quantised, mode="eval").logits.argmax(1) == batch.y
