"""Times each stand-in beside its original, as users call them: anew for each batch, on changing weights."""

import argparse
import contextlib
import copy
import functools
import importlib
import io
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import made_up
from benchmarks.arguments import add_names, positive, timing_parser
from benchmarks.report import Entry, Report, recording_failure
from benchmarks.stock import originals
from benchmarks.targets import compat_target
from benchmarks.timing import Action, interleave, quantiles, seconds
from fastcore_at import compat
from fastcore_at.kernels.proof import cudnn_switch

# The model and the batch size, without options.
_DEFAULTS = {"cpu": ("resnet8", 32), "cuda": ("resnet18", 128)}
_EPS = made_up.EPS


class _User:
    """One side's own model and optimiser."""

    def __init__(self, ours: bool, model: nn.Module, x: Tensor, y: Tensor) -> None:
        self.ours, self.model, self.x, self.y = ours, copy.deepcopy(model), x, y
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-4, momentum=0.9)
        self._weights, self._nudge = [weight.data for weight in self.model.parameters()], 1 + 2**-10
        self._half = x.new_full((3, 1, 1), 0.5)

    def torchattack(self, name: str) -> Tensor:
        package = compat.torchattacks if self.ours else importlib.import_module("torchattacks")
        return getattr(package, name)(self.model)(self.x, self.y)

    def attack_pgd(self) -> Tensor:
        def normalize(x: Tensor) -> Tensor:
            # The arithmetic of a real one, on a model that was trained without.
            return (x - (self._half - 0.5)) / (2 * self._half)

        attack: Any = compat.attack_pgd if self.ours else originals.attack_pgd
        return self.x + attack(
            self.model, self.x, self.y, _EPS, _EPS / 4, 10, 1, "l_inf", normalize=normalize
        )

    def official_autoattack(self) -> Tensor:
        options: dict[str, Any] = {"eps": _EPS, "device": self.x.device}
        if self.ours:
            suite = compat.AutoAttack(self.model, verbose=False, **options)
            return suite.run_standard_evaluation(self.x, self.y, return_labels=True)[0]
        theirs = importlib.import_module("pyautoattack").AutoAttack(self.model, **options)
        return theirs.run_standard_evaluation(self.x, self.y)[0]

    def benchmark(self) -> Tensor:
        """The two accuracies. RobustBench scores, runs the reference and scores again, 32 at a time."""
        pixels, device = (255 * self.x).round().byte(), self.x.device
        if self.ours:
            with tempfile.TemporaryDirectory() as data, contextlib.redirect_stdout(io.StringIO()):
                records = torch.cat((self.y[:, None].byte(), pixels.flatten(1)), 1).cpu().numpy()
                (folder := Path(data, "cifar-10-batches-py")).mkdir()
                records.tofile(folder / "test_batch.bin")
                return torch.tensor(
                    compat.benchmark(self.model, len(pixels), data_dir=data, device=device, eps=_EPS)
                )
        suite = importlib.import_module("pyautoattack").AutoAttack(self.model, eps=_EPS, device=device)
        found = suite.run_standard_evaluation(x := pixels / 255, self.y, batch_size=32)[0]
        with torch.no_grad():
            logits = (torch.cat([self.model(part) for part in each.split(32)]) for each in (x, found))
            return torch.stack([(each.argmax(1) == self.y).float().mean() for each in logits]).cpu()

    def call(self, attack: "Attack") -> None:
        self._nudge = 1 / self._nudge
        torch._foreach_mul_(self._weights, self._nudge)
        attack(self)

    def train(self, attack: "Attack") -> None:
        loss = nn.functional.cross_entropy(self.model(attack(self)), self.y)
        self.optimizer.zero_grad()
        self._descend(loss)

    def score(self, attack: "Attack") -> None:
        images = attack(self)
        with torch.no_grad():
            (self.model(images).argmax(1) == self.y).sum().item()

    def train_on(self, name: str) -> None:
        loss = getattr(compat if self.ours else originals, name)
        self._descend(loss(self.model, self.x, self.y, self.optimizer))

    def _descend(self, loss: Tensor) -> None:
        loss.backward()
        self.optimizer.step()
        loss.item()


Attack = Callable[[_User], Tensor]


@dataclass(frozen=True)
class _Case:
    scopes: dict[str, Callable[[_User], None]]
    """What is timed. The target is for the first."""
    training: bool
    one_round: bool = False


def _attack_case(attack: Attack, training: bool, one_round: bool = False) -> _Case:
    scopes = {"call": _User.call} | ({} if one_round else {"loop": _User.train if training else _User.score})
    return _Case(
        {name: functools.partial(use, attack=attack) for name, use in scopes.items()}, training, one_round
    )


def _torchattack(name: str) -> Attack:
    return functools.partial(_User.torchattack, name=name)


_QUICK = {
    **{
        name: _attack_case(_torchattack(name), True)
        for name in ("FGSM", "FFGSM", "RFGSM", "PGD", "PGDL2", "TPGD")
    },
    **{name: _attack_case(_torchattack(name), False) for name in ("APGD", "APGDT")},
    **{
        name: _Case({"loop": functools.partial(_User.train_on, name=name)}, True)
        for name in ("trades_loss", "mart_loss")
    },
    "attack_pgd": _attack_case(_User.attack_pgd, True),
}
CASES = _QUICK | {
    "AutoAttack": _attack_case(_torchattack("AutoAttack"), False, one_round=True),
    "official-AutoAttack": _attack_case(_User.official_autoattack, False, one_round=True),
    "benchmark": _attack_case(_User.benchmark, False, one_round=True),
}


def make_parser() -> argparse.ArgumentParser:
    parser = timing_parser("compat", __doc__, burst=0.15)
    add_names(parser, "--cases", CASES, ",".join(_QUICK))
    parser.add_argument("--model", help="default: resnet8 on the CPU, resnet18 on a GPU")
    parser.add_argument("--batch-size", type=positive, help="default: 32 on the CPU, 128 on a GPU")
    return parser


def _race(name: str, case: _Case, users: dict[str, _User], options: argparse.Namespace) -> Entry:
    actions: dict[str, Action] = {side: functools.partial(case.scopes[name], users[side]) for side in users}
    entries: dict[str, Entry] = {side: {"name": side} for side in users}
    times: dict[str, list[float]] = {}
    for side, action in actions.items():
        with recording_failure(entries[side]):
            entries[side]["first_call_s"] = first = seconds(action, options.device)
            if case.one_round:
                # These take up to minutes. The original keeps nothing, so its first call is like any other.
                times[side] = [seconds(action, options.device) if side == "ours" else first]
    if not case.one_round:
        times = interleave(actions, entries, options.device, options.rounds, options.burst)
    for side, samples in times.items():
        entries[side]["ms"] = quantiles(samples, 1e3)
    scope: Entry = {"name": name, "contenders": list(entries.values())}
    if times.keys() == users.keys():
        scope["speed_up"] = entries["original"]["ms"]["q50"] / entries["ours"]["ms"]["q50"]
    return scope


def main(argv: list[str]) -> Entry:
    options = make_parser().parse_args(argv)
    name, size = _DEFAULTS[options.device.type]
    name, size = options.model or name, options.batch_size or size
    report = Report("compat", argv, options.device, options.json)
    report.data.update(model=name, batch_size=size)
    model, x, y = made_up.make(name, size, options.device)
    x, y = x.to(options.device), y.to(options.device)
    for label in options.cases:
        case = CASES[label]
        users = {
            side: _User(side == "ours", model.train(case.training), x, y) for side in ("original", "ours")
        }
        with cudnn_switch("benchmark", True):
            scopes = [_race(scope, case, users, options) for scope in case.scopes]
        speed_up = scopes[0].get("speed_up")
        targets = [compat_target(speed_up, options.device.type == "cuda")] if speed_up else []
        report.add({"name": label, "scopes": scopes, "targets": targets})
    return report.finish()
