"""The attacks that evaluation offers, by name."""

from dataclasses import dataclass
from typing import Any

from fastcore_at.attacks import Threat, losses
from fastcore_at.attacks.apgd import APGD
from fastcore_at.attacks.fab import FAB
from fastcore_at.attacks.pgd import PGD
from fastcore_at.attacks.search import Attack
from fastcore_at.attacks.square import Square
from fastcore_at.evaluation.names import REFERENCE, SUITES
from fastcore_at.evaluation.protocol import Protocol

_MOST_TARGETS = 9


@dataclass(frozen=True)
class Plan:
    """One attack's runs on a sample: target by target, and for each, restart by restart."""

    name: str
    attack: Attack[Any]
    restarts: int = 1
    targets: int = 0

    @property
    def runs(self) -> int:
        return max(self.targets, 1) * self.restarts

    @property
    def label(self) -> str:
        """All that decides its verdicts, besides the model, the data, the threat and the seed."""
        step_size = self.attack.step_size if isinstance(self.attack, PGD) else None
        share = getattr(self.attack, "rising_share", APGD.rising_share)
        unusual = "" if share == APGD.rising_share else f" {share}"
        return f"{self.name} {self.attack.steps} {self.restarts} {self.targets} {step_size}{unusual}"


def plans_for(name: str, protocol: Protocol, classes: int) -> list[Plan]:
    """The stages of one of our own attacks. Each sees the survivors of the one before."""
    if name in SUITES:
        return [_plan(stage, protocol, classes, restarts=1) for stage in SUITES[name]]
    return [] if name == "clean" else [_plan(name, protocol, classes, protocol.restarts)]


def title_of(name: str, classes: int) -> str:
    """Only the whole standard suite is called AutoAttack."""
    if name == "aa" and classes < losses.DLR_CLASSES:
        return f"AutoAttack adapted to {classes} classes (non-standard)"
    return {"aa": "AutoAttack", REFERENCE: "AutoAttack", "aa-quick": "APGD-CE + APGD-T"}.get(name, name)


def target_count(classes: int) -> int:
    return min(_MOST_TARGETS, classes - 1)


def auto_attack_stage(name: str, threat: Threat, classes: int, **sizes: Any) -> Attack[Any]:
    """One of AutoAttack's attacks, at its standard sizes but for those given."""
    if name in ("fab-t", "square"):
        return (FAB if name == "fab-t" else Square)(threat, **sizes)
    untargeted = {"apgd-ce": losses.CROSS_ENTROPY, "apgd-dlr": losses.DLR}
    return APGD(threat, loss=untargeted.get(name) or losses.targeted_loss(classes), **sizes)


def _plan(name: str, protocol: Protocol, classes: int, restarts: int) -> Plan:
    threat, (family, _, steps) = Threat(protocol.eps, protocol.norm), name.partition("-")
    if family == "fgsm":
        return Plan(name, PGD(threat, 1, threat.eps, random_start=False))
    if family in ("pgd", "cw"):
        loss = losses.CROSS_ENTROPY if family == "pgd" else losses.MARGIN
        return Plan(name, PGD(threat, int(steps), protocol.step_size, loss), restarts)
    targets = target_count(classes) if name.endswith("-t") else 0
    return Plan(name, auto_attack_stage(name, threat, classes), restarts, targets)
