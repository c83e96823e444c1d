"""The numbers of a report: which runs are averaged, and what stands beside the averages."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import isclose

from fastcore_at.reporting.manifest import CHECKPOINTS, Published
from fastcore_at.reporting.records import Attack, Conditions, Group, Score, Spread, Trial, hardware_of

BASELINE = "fgsm-rs"
_ORDER = ("clean", "fgsm", "pgd", "cw", "apgd", "fab", "square", "aa")


@dataclass(frozen=True)
class Cost:
    seconds: Spread | None
    """None if the runs had different hardware."""
    hardware: str
    peak_memory: int | None
    baseline: Group | None = None
    relative: float | None = None


@dataclass
class Line:
    """Seeds that are averaged, at one checkpoint. With no checkpoint, seeds that have no scores."""

    group: Group
    trials: list[Trial]
    status: str
    checkpoint: str = ""
    scores: dict[Attack, Spread] = field(default_factory=dict)
    cost: Cost | None = None
    chose_checkpoint: bool = False
    warnings: list[str] = field(default_factory=list)
    published: Published | None = None

    def published_score(self, attack: Attack) -> tuple[float, float | None] | None:
        """With its spread, if that was published."""
        name = "aa" if attack.title == "AutoAttack" else attack.name
        usual = attack.title in ("AutoAttack", attack.name) and attack == Attack(attack.name, attack.title)
        if self.published is None or not usual or name not in getattr(self.published, self.checkpoint):
            return None
        # A paper's spread is that of its headline checkpoint.
        headline = self.checkpoint == ("best" if self.published.best else "last")
        return getattr(self.published, self.checkpoint)[name], self.published.spread.get(
            name
        ) if headline else None


@dataclass(frozen=True)
class Summary:
    conditions: Conditions | None
    """None if nothing has been scored."""
    attacks: list[Attack]
    lines: list[Line]


def summarize(groups: Sequence[Group]) -> list[Summary]:
    """One for each set of conditions. The first has the most runs, and lists those that have no scores."""
    runs = Counter(
        conditions
        for group in groups
        for trial in group.finished
        for conditions in dict.fromkeys(score.conditions for score in trial.scores)
    )
    ranked = sorted(runs, key=lambda each: (each.in_training, -runs[each], -each.samples, each.balanced))
    summaries = []
    for place, conditions in enumerate([*ranked] or [None]):
        lines = [line for group in groups for line in _lines(group, groups, conditions, place == 0)]
        attacks = sorted({attack for line in lines for attack in line.scores}, key=_strength)
        summaries.append(Summary(conditions, attacks, lines))
    return summaries


def _strength(attack: Attack) -> tuple[int, bool, int, str]:
    family, _, rest = attack.name.partition("-")
    place = _ORDER.index(family) if family in _ORDER else len(_ORDER)
    return place, attack.name != "aa-quick", int(rest) if rest.isdecimal() else 0, str(attack)


def _scores(trial: Trial, conditions: Conditions | None, checkpoint: str | None = None) -> list[Score]:
    return [s for s in trial.scores if s.conditions == conditions and checkpoint in (None, s.checkpoint)]


def _lines(
    group: Group, groups: Sequence[Group], conditions: Conditions | None, first: bool
) -> Iterator[Line]:
    scored = [trial for trial in group.finished if _scores(trial, conditions)]
    if conditions is not None:
        # A mean over collapsed and sound seeds describes neither, so each collapsed one has its own line.
        sound = [trial for trial in scored if trial.collapse is None]
        parts = [sound] * bool(sound) + [[trial] for trial in scored if trial.collapse is not None]
        for part in parts:
            for checkpoint in CHECKPOINTS:
                if trials := [trial for trial in part if _scores(trial, conditions, checkpoint)]:
                    line = _scored_line(group, trials, conditions, checkpoint)
                    line.cost = _cost(group, trials, groups)
                    line.published = _comparable(group, conditions) if part is parts[0] else None
                    yield line
    if not (scored or (first and not any(trial.scores for trial in group.finished))):
        return
    if group.missing:
        yield Line(group, [], "cannot be run")
    rest: dict[str, list[Trial]] = {}
    for trial in (trial for trial in group.trials if not any(trial is other for other in scored)):
        unscored = "scored under other conditions" if trial.scores else "not scored"
        status = unscored if trial.status == "finished" else trial.status
        rest.setdefault(status + ", collapsed" * (trial.collapse is not None), []).append(trial)
    yield from (Line(group, trials, status) for status, trials in rest.items())


def _scored_line(group: Group, trials: list[Trial], conditions: Conditions, checkpoint: str) -> Line:
    line = Line(group, trials, "finished" if trials[0].collapse is None else "collapsed", checkpoint)
    scores = [(trial, score) for trial in trials for score in _scores(trial, conditions, checkpoint)]
    for attack in {score.attack for _, score in scores}:
        values = (trial.accuracy(conditions, checkpoint, attack) for trial in trials)
        line.scores[attack] = Spread.of([value for value in values if value is not None])
    line.chose_checkpoint = any(score.chose_checkpoint for _, score in scores)
    warnings = (f"{trial.name}, {checkpoint}: {text}" for trial, score in scores for text in score.warnings)
    line.warnings = list(dict.fromkeys(warnings))
    return line


def _comparable(group: Group, conditions: Conditions) -> Published | None:
    published = group.published
    if published is None or conditions.split != "test" or conditions.norm != published.norm:
        return None
    return published if isclose(conditions.eps, published.eps) and not conditions.balanced else None


def _cost(group: Group, trials: list[Trial], groups: Sequence[Group]) -> Cost:
    hardware = hardware_of(trials)
    if len(hardware) > 1:
        return Cost(None, "mixed", None)
    seconds, name = Spread.of([trial.seconds for trial in trials]), hardware.pop()
    memory = max((trial.peak_memory or 0 for trial in trials), default=0) or None

    def timed(other: Group) -> list[Trial]:
        """The seeds of its first line that ran on the same hardware."""
        same = [trial for trial in other.finished if name and hardware_of([trial]) == {name}]
        return [trial for trial in same if trial.collapse is None] or same

    baselines = [
        other
        for other in groups
        if other.method == BASELINE
        and timed(other)
        and all(other.settings[key] == group.settings[key] for key in ("model", "data_digest", "image_size"))
    ]
    if not baselines:
        return Cost(seconds, name, memory)
    baseline = min(baselines, key=lambda other: other.sweep != group.sweep)
    unit = Spread.of([trial.seconds for trial in timed(baseline)]).mean
    return Cost(seconds, name, memory, baseline, seconds.mean / unit)
