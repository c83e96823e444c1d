"""Reads a run's folder into the record that reports are made from."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from math import isclose
from pathlib import Path
from typing import Any

from fastcore_at.errors import InputError
from fastcore_at.methods import METHODS
from fastcore_at.models.checkpoint import OWN_MODULE, Card
from fastcore_at.reporting.manifest import CHECKPOINTS
from fastcore_at.reporting.records import Attack, Conditions, Score, Trial
from fastcore_at.training.folder import Run
from fastcore_at.training.results import stored_results
from fastcore_at.training.settings import INCIDENTAL, Settings
from fastcore_at.training.validation import ROBUST


def read_trial(folder: Path, only: Mapping[str, str] | None = None) -> Trial:
    """`only` names each checkpoint's one evaluation. One damaged run does not stop a report."""
    try:
        return _read(Run(folder), only)
    except (InputError, OSError) as error:
        problem = str(error).replace(f"{folder}/", "")
    except (ValueError, KeyError, TypeError, AttributeError):
        problem = "its config.toml, metrics.jsonl or evaluations are damaged."
    return Trial(folder, None, "unreadable", problem)


def _read(run: Run, only: Mapping[str, str] | None) -> Trial:
    config, history = run.config, run.history
    data = Path(config["data"]).name
    trial = Trial(run.path, config["seed"], "finished", "", _defining(config), data, history)
    if len(history) < config["epochs"]:
        trial.status, trial.detail = "unfinished", f"{len(history)} of {config['epochs']} epochs."
        return trial
    cards = _cards(run)
    for result in stored_results(run.path):
        checkpoint, name = Path(result["checkpoint"]).stem, Path(result["stored"]).name
        wanted = checkpoint in CHECKPOINTS and (only is None or name == Path(only.get(checkpoint, "")).name)
        if wanted and _is_current(result, checkpoint, cards.get(checkpoint), config):
            trial.scores += (scores := list(_scores(result, checkpoint, trial)))
            if result.get("skewed_classes") or any(
                row.get("validation", {}).get("balanced") for row in history
            ):
                trial.scores += (_balanced(score, result) for score in scores)
    return trial


def _cards(run: Run) -> dict[str, Card]:
    """Checkpoints may have been deleted to save space."""
    return {name: getattr(run, name) for name in CHECKPOINTS if run.tensors_path(name).exists()}


def _defining(config: dict[str, Any]) -> dict[str, Any]:
    # A run from before a setting existed ran with its default.
    classes: list[Any] = [Settings, *([METHODS[config["method"]]] if config["method"] in METHODS else [])]
    defaults = {field.name: field.default for cls in classes for field in dataclasses.fields(cls)}
    ignored = ("seed", "format_version", "identity", *INCIDENTAL)
    settings = {key: value for key, value in (defaults | config).items() if key not in ignored}
    settings = {key: value for key, value in settings.items() if value not in (None, dataclasses.MISSING)}
    digests = {f"{key}_digest": value for key, value in config["identity"].items()}
    # This one is taken in an order that follows the seed, so the set's path has to stand for it.
    if digests.pop("val_data_digest", None):
        settings["chosen_on"] = config["test_data" if config["select_on"] == "test" else "val_data"]
    return json.loads(json.dumps(settings | digests))


def _is_current(result: dict[str, Any], checkpoint: str, card: Card | None, config: dict[str, Any]) -> bool:
    """Not so if it was taken before the run went on, or of the weights in another model or normalisation."""
    if config["model"] not in (result["model"], OWN_MODULE):
        return False
    if any(result[key] != config[key] for key in ("mean", "std")):
        return False
    if card:
        return (result["epoch"], result["weights"]) == (card.epoch, card.weights)
    return checkpoint == "best" or result["epoch"] == config["epochs"]


def conditions_of(facts: dict[str, Any], trial: Trial) -> Conditions:
    # Each seed draws its own hold-out from the training data.
    content = trial.settings["data_digest"] if facts["split"] == "hold-out" else facts["data_digest"]
    return Conditions(
        Path(facts["data"]).name, content, *(facts[k] for k in ("split", "samples", "eps", "norm"))
    )


def _scores(result: dict[str, Any], checkpoint: str, trial: Trial) -> Iterator[Score]:
    conditions = conditions_of(result, trial)
    for name, accuracy in result["accuracy"].items():
        unusual = name.startswith(("pgd-", "cw-")) and not isclose(result["step_size"], result["eps"] / 4)
        restarts = max((stage["restarts"] for stage in result["stages"][name]), default=1)
        attack = Attack(name, result["titles"][name], result["step_size"] if unusual else None, restarts)
        chose = bool(result["split_chose_checkpoint"])
        yield Score(conditions, checkpoint, attack, float(accuracy), chose, tuple(result["warnings"]))


def _balanced(score: Score, result: dict[str, Any]) -> Score:
    accuracy = float(result["balanced_accuracy"][score.attack.name])
    return dataclasses.replace(
        score, conditions=dataclasses.replace(score.conditions, balanced=True), accuracy=accuracy
    )


def validation_scores(trial: Trial) -> Iterator[Score]:
    """What the checkpoints say of themselves."""
    chooser = trial.settings.get("chosen_on")
    for checkpoint, card in _cards(Run(trial.folder)).items():
        if ROBUST in (scores := card.validation):
            conditions = Conditions(
                Path(chooser).name if chooser else trial.data,
                f"{card.trained_on} {chooser}",
                scores["split"],
                scores["samples"],
                card.eps,
                card.norm,
                in_training=True,
                balanced=scores["balanced"],
            )
            for name in ("clean", ROBUST):
                yield Score(conditions, checkpoint, Attack(name, name), scores[name], checkpoint == "best")
