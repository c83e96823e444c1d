"""Refuses a mistyped name or value before PyTorch loads. The library checks all of it again, and more."""

from collections.abc import Mapping
from typing import Any, Literal

from fastcore_at.cli import catalogue
from fastcore_at.errors import InputError
from fastcore_at.evaluation.names import attack_names
from fastcore_at.models.names import check_model_name
from fastcore_at.options import (
    Name,
    Whole,
    check_device_name,
    check_eps,
    check_owners,
    convert,
    convert_all,
    listed,
    plain_name,
    unknown,
)
from fastcore_at.training.config_file import read_settings
from fastcore_at.training.presets import PRESETS
from fastcore_at.training.recipes import read_recipe

_OF_SWEEP = (
    "methods",
    "seeds",
    "vary",
    "rows",
    "attacks",
    "eval_eps",
    "eval_norm",
    "step_size",
    "samples",
    "device",
)


def check_options(options: Mapping[str, Any]) -> None:
    """Those that several commands have. None stands for one that is not given."""
    given = {key: value for key, value in options.items() if value is not None}
    for key, choices in catalogue.choices().items():
        if key in given:
            convert(key, given[key], Literal[tuple(choices)])
    for key in given.keys() & {"eps", "step_size"}:
        convert(key, given[key], float)
    for key, check in (("attacks", attack_names), ("model", check_model_name), ("device", check_device_name)):
        if key in given:
            check(plain_name(given[key]) if key == "model" else given[key])


def check_training(keywords: Mapping[str, Any]) -> None:
    """`keywords` are those of `train`, as text."""
    given = read_settings(keywords.get("config")) | dict(keywords)
    recipe = read_recipe(given["recipe"]) if "recipe" in given else None
    methods = {row.method for row in recipe.rows} if recipe else {"law"}
    if "method" in given:
        methods = {convert("method", given["method"], str)}
    values = _converted({key: given[key] for key in given if key not in ("config", "out", "recipe")}, methods)
    check_options(keywords)
    if convert("preset", values.get("preset", "auto"), Name) not in ("auto", *PRESETS):
        raise unknown("preset", values["preset"], PRESETS)
    if recipe is None and "eps" in keywords.keys() & values.keys() and values.get("norm", "linf") == "linf":
        check_eps(values["eps"])


def check_sweep(keywords: Mapping[str, Any]) -> None:
    check_options({key: keywords.get(key) for key in ("attacks", "step_size")})
    check_options({"eps": keywords.get("eval_eps"), "norm": keywords.get("eval_norm")})
    for device in listed("device", keywords.get("device", "auto")):
        check_device_name(device)
    for seed in listed("seeds", keywords.get("seeds", 0)):
        convert("seed", seed, Whole)
    varied = {key: listed(key, values) for key, values in keywords["vary"].items()}
    shared = {key: value for key, value in keywords.items() if key not in _OF_SWEEP}
    shared |= {key: values[0] for key, values in varied.items()}
    # Each value is tried once, beside the first of the others.
    changes = [{}, *({key: value} for key, values in varied.items() for value in values[1:])]
    names = listed("methods", keywords["methods"]) if "methods" in keywords else []
    for name in names:
        if ":" not in name:
            catalogue.method(name)
    methods = [{"method": name} for name in names] or [{}]
    for method in methods:
        for change in changes:
            try:
                check_training(shared | method | change)
            except InputError as error:
                if len(methods) == 1:
                    raise
                raise InputError(
                    f"For {method['method']}: {error} A sweep gives its options to every method."
                ) from None


def _converted(given: Mapping[str, Any], methods: set[str]) -> dict[str, Any]:
    kinds = _kinds(catalogue.settings())
    if any(":" in name for name in methods):
        # Only the user's class knows its own options.
        return convert_all({key: given[key] for key in given if key in kinds}, kinds)
    options = {name: entry["options"] for name, entry in catalogue.methods().items()}
    if len(methods) > 1:
        return convert_all(given, {key: Any for each in options.values() for key in each} | kinds)
    method = catalogue.method(*methods)
    kinds |= _kinds(method)
    check_owners(given.keys() - kinds.keys(), method["name"], method["fixed"], options)
    return convert_all(given, kinds)


def _kinds(entry: catalogue.Entry) -> dict[str, Any]:
    """Wide ones, told from the defaults."""

    def kind(key: str, default: object) -> Any:
        if key in entry["choices"]:
            return Literal[tuple(entry["choices"][key])]
        if isinstance(default, bool):
            return bool
        return Any if isinstance(default, str | list) else float

    return {key: kind(key, default) for key, default in entry["options"].items()}
