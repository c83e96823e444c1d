"""LAS over each base method, its two baselines and its control, with the released code's settings."""

from torch import Tensor, no_grad

from fastcore_at.methods.awp import RICE_200, Awp
from fastcore_at.methods.base import Settings
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.las import AHEAD_ATTACK, LEARNING, LOOK_AHEAD, Las
from fastcore_at.methods.multistep import Examples
from fastcore_at.methods.network import Network
from fastcore_at.methods.sources import IMAGENET_90, LAS_SMOOTHING
from fastcore_at.methods.trades import NOISE_AT_8, Trades
from fastcore_at.options import Whole

# The supplement prints drops at 105 and 110 epochs, of 110.
_BASELINES_RECIPE = {"milestones": (105 / 110,)}


class LasAt(Las):
    summary = "PGD-AT in which a second network chooses each sample's eps, step size and step count"
    presets = {
        **IMAGENET_90,
        "cifar100": {**LAS_SMOOTHING["cifar100"], "steps_range": (3, 12), "strategy_momentum": 0.9},
        "tiny-imagenet": {**LAS_SMOOTHING["tiny-imagenet"], "strategy_every": 1, "strategy_lr_follows": True},
    }

    smoothing = 0.3


class LasMadry(LasAt):
    summary = "las-at on a schedule of 200 epochs, to be scored at the last"
    guesses = f"{Las.guesses} No script was released, so all but the schedule is las-at's."
    recipe = RICE_200
    presets = {name: own for name, own in LasAt.presets.items() if name not in IMAGENET_90}


class LasTrades(Las, Trades):
    summary = "TRADES in which a second network chooses each sample's attack and divergence weight"
    guesses = f"{Las.guesses} The reward's train-mode passes leave the running statistics alone."
    recipe = {"epochs": 100, "milestones": (0.75, 0.9)}
    presets = {
        "cifar100": {"eps_range": (5, 10), "clean_weight": 2.0},
        "tiny-imagenet": {"eps_range": (5, 10), "clean_weight": 2.0, "strategy_momentum": 0.0, "epochs": 110},
    }

    init_scale = NOISE_AT_8
    eps_range = (5, 9)
    steps_range = (7, 14)
    step_range = (2, 4)
    kl_range: tuple[Whole, ...] = (5, 9)
    """Empty for no such head: every sample then has `kl_weight`."""
    strategy_every = 1
    strategy_lr_follows = True
    strategy_momentum = 0.9
    strength_cap = 20.0
    robust_weight = 8.0
    clean_weight = 4.0

    @classmethod
    def implied(cls, given: Settings) -> Settings:
        paper = super().implied(given)
        return paper and {**paper, "kl_range": (), "weight_decay": 2e-4}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kl_range:
            self.refuse_unused("an empty kl_range", "kl_weight")

    def units(self) -> dict[str, float]:
        return super().units() | ({"kl": 1} if self.kl_range else {})

    def strengths(self, network: Network, batch: Batch, examples: Examples) -> Tensor:
        with network.trial(), no_grad():
            return self.score(network, batch, examples).losses


class LasAwp(Las, Awp):
    summary = "AWP in which a second network chooses each sample's attack"
    guesses = f"{Las.guesses} The code's unnormalised reward passes are not copied."
    presets = {
        name: {"steps_range": (8, 15), "strategy_every": 10, "clean_weight": 2.0, **own}
        for name, own in {
            "cifar100": {"robust_weight": 4.0, "strategy_momentum": 0.9},
            "tiny-imagenet": {"robust_weight": 8.0},
        }.items()
    }

    attack_mode = "eval"
    eps_range = (7, 15)
    steps_range = (8, 16)
    step_range = (2, 5)
    clip_to_eps = True
    strategy_every = 1
    strategy_lr_follows = True
    robust_weight = 1.0
    clean_weight = 1.0
    ahead_smoothing = 0.3


class Ohl(LasAt):
    summary = "A baseline for LAS: the reward is the look-ahead's accuracy on images that it did not see"
    paper = "Lin et al., Online Hyper-parameter Learning for Auto-Augmentation Strategy, 2019"
    guesses = (
        "The LAS supplement does not give this reward. A strategy step looks ahead on the first half of the "
        "batch, and is rewarded with the clean accuracy on the second. All else is las-at's."
    )
    recipe = _BASELINES_RECIPE
    fixed = (*Las.fixed, "strength_weight", "strength_cap", "robust_weight", "clean_weight", *AHEAD_ATTACK)

    strength_weight = 0.0
    robust_weight = 0.0
    clean_weight = 1.0

    def divide(self, batch: Batch) -> tuple[Batch, Batch]:
        # A batch of one has only itself to be judged on.
        middle = (len(batch.y) + 1) // 2
        return batch.part(slice(middle)), batch.part(slice(min(middle, len(batch.y) - 1), None))


class AdvHp(LasAt):
    summary = "A baseline for LAS: the reward is the attack's loss alone, with no look-ahead"
    paper = "Zhang et al., Adversarial AutoAugment, 2020"
    guesses = "The LAS supplement does not give this reward. All else is las-at's."
    recipe = _BASELINES_RECIPE
    fixed = (*Las.fixed, "strength_weight", "robust_weight", "clean_weight", *LOOK_AHEAD)

    robust_weight = 0.0
    clean_weight = 0.0


class LasUniform(LasAt):
    summary = "A control for las-at: strategies are drawn uniformly, with no second network"
    fixed = (*Las.fixed, "policy", *LEARNING)

    policy = "uniform"
