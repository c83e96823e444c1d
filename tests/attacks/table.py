"""Every attack that a user can call, behind one signature, and random problems to call it on."""

import copy
import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import fastcore_at as fat
from fastcore_at import compat
from fastcore_at.compat import torchattacks, trades
from fastcore_at.evaluation import Evaluation

NORMS = {"linf": "Linf", "l2": "L2"}
LOWER_CASE_NORMS = {"linf": "l_inf", "l2": "l_2"}


class Found(NamedTuple):
    images: Tensor
    result: Evaluation | None = None


@dataclass(frozen=True)
class Entry:
    name: str
    norm: str
    run: Callable[..., Found]
    """Takes the model, images, labels, eps, norm, seed and number of slots."""
    judges: bool = False
    """It confirms its successes, returns all other images unchanged, and leaves PyTorch's generator alone."""
    exact_up_to: int = 0
    """On a linear model with at most so many classes, it breaks all that can be broken."""
    trains: bool = False
    """It goes on to passes in train mode."""

    def __call__(self, model, x, y, eps, seed=0, slots=None):
        return self.run(model, x, y, eps, self.norm, seed, slots)

    def __str__(self):
        return f"{self.name} {self.norm}"


def native(name, model, x, y, eps, norm, seed, slots):
    result = fat.evaluate(
        model, x, y, ["clean", name], eps=eps, norm=norm, seed=seed, batch_size=slots, keep_examples=True
    )
    index, images = result.examples[name]
    return Found(x.index_copy(0, index, images), result)


def fixed_step(name, model, x, y, eps, norm, seed, slots):
    torch.manual_seed(seed)
    sizes = {"FGSM": {}, "FFGSM": {"alpha": 2 * eps}}.get(name, {"alpha": eps / 2, "steps": 16})
    return Found(getattr(torchattacks, name)(model, eps=eps, **sizes)(x, y))


def auto(name, model, x, y, eps, norm, seed, slots):
    sizes = {} if name == "AutoAttack" else {"steps": 30}
    return Found(getattr(torchattacks, name)(model, NORMS[norm], eps, seed=seed, **sizes)(x, y))


def official(model, x, y, eps, norm, seed, slots):
    suite = compat.AutoAttack(model, NORMS[norm], eps, seed, verbose=False, device=x.device)
    suite.apgd.n_iter = suite.apgd_targeted.n_iter = suite.fab.n_iter = 30
    return Found(suite.run_standard_evaluation(x, y))


def rice(model, x, y, eps, norm, seed, slots):
    torch.manual_seed(seed)
    # It attacks in the mode that the model is in.
    with fat.models.evaluating(model):
        return Found(
            x + compat.attack_pgd(model, x, y, eps, eps / 2, 16, 2, LOWER_CASE_NORMS[norm], normalize=None)
        )


def loss(name, model, x, y, eps, norm, seed, slots):
    torch.manual_seed(seed)
    found, attack = [], trades._attack
    optimizer = torch.optim.SGD([nn.Parameter(x.new_zeros(1))])
    with mock.patch.object(trades, "_attack", lambda *given: found.append(attack(*given)) or found[0]):
        getattr(compat, name)(model, x, y, optimizer, eps / 2, eps, 8, distance=LOWER_CASE_NORMS[norm])
    return Found(found[0])


def _entries(run, exact, norms=NORMS, **traits):
    return [
        Entry(name, norm, functools.partial(run, name), exact_up_to=classes, **traits)
        for name, classes in exact.items()
        for norm in norms
    ]


_UNTARGETED = dict.fromkeys(("fgsm", "pgd-30", "cw-30", "apgd-ce"), 2)
_TARGETED = dict.fromkeys(("apgd-t", "aa-quick", "aa"), 10)
NATIVE = _entries(native, {**_UNTARGETED, **_TARGETED, "fab-t": 10, "square": 0}, judges=True)
TABLE = [
    *NATIVE,
    *_entries(fixed_step, {"FGSM": 2, "FFGSM": 2, "RFGSM": 2, "PGD": 2, "TPGD": 0}, ["linf"]),
    *_entries(fixed_step, {"PGDL2": 2}, ["l2"]),
    *_entries(auto, {"APGD": 2, "APGDT": 10, "AutoAttack": 10}, judges=True),
    *(Entry("official", norm, official, judges=True, exact_up_to=10) for norm in NORMS),
    *(Entry("attack_pgd", norm, rice, exact_up_to=2) for norm in NORMS),
    *_entries(loss, {"trades_loss": 0}, trains=True),
    *_entries(loss, {"mart_loss": 2}, ["linf"], trains=True),
]

_LAYOUTS = (
    lambda x: x,
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.repeat_interleave(2, 3)[..., ::2],
    lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
)


class Problem:
    """A random batch, with pixels on the faces of the box and some wrong labels, and a small network."""

    def __init__(self, entry, seed, dtype=torch.float32):
        draw = random.Random(f"{entry} {seed}")
        torch.manual_seed(draw.getrandbits(32))
        channels, self.classes = draw.choice((1, 2, 3, 5)), draw.choice((2, 3, 4, 10, 37))
        count, sides = draw.choice((1, 2, 3, 7, 13)), (draw.randint(1, 9), draw.randint(2, 9))
        self.model = nn.Sequential(
            nn.Conv2d(channels, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.Tanh(),
            nn.Dropout(0.2),
            nn.Flatten(),
            head := nn.Linear(4 * sides[0] * sides[1], self.classes),
        ).to(dtype)
        x = (1.4 * torch.rand(count, channels, *sides, dtype=dtype) - 0.2).clamp(0, 1)
        self.x = draw.choice(_LAYOUTS)(x)
        with torch.no_grad():
            self.model(torch.rand(8, channels, *sides, dtype=dtype))
            self.y = self.model.eval()(x).argmax(1)
        self.y[2::5] = (self.y[2::5] + 1) % self.classes
        self.model.train(draw.random() < 0.5)
        head.weight.grad = torch.ones_like(head.weight)
        head.bias.requires_grad_(False)
        self.eps = 10 ** draw.uniform(-2.5, -0.2) * (1 if entry.norm == "linf" else x[0].numel() ** 0.5)

    def is_right(self, images):
        with torch.no_grad():
            return copy.deepcopy(self.model).eval()(images).argmax(1) == self.y
