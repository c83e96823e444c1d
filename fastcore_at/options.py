"""Typed options: turns text, TOML values and keywords into the fields of a dataclass."""

import dataclasses
import difflib
import math
import numbers
import os
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from fastcore_at.errors import InputError


class Rule(NamedTuple):
    holds: Callable[[float], bool]
    wording: str


Positive = Annotated[float, Rule(lambda value: value > 0, "above 0")]
NonNegative = Annotated[float, Rule(lambda value: value >= 0, "at least 0")]
Share = Annotated[float, Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")]
Count = Annotated[int, Rule(lambda value: value >= 1, "at least 1")]
Whole = Annotated[int, Rule(lambda value: 0 <= value < 2**63, "at least 0 and below 2**63")]

_BOOLEANS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


def option_types(cls: type) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    known = sorted(known)
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def convert_all(values: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    for key in values:
        if key not in kinds:
            raise unknown("option", key, kinds)
    return {key: convert(key, value, kinds[key]) for key, value in values.items()}


def convert(key: str, value: Any, kind: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return None if value is None else convert(key, value, arguments[0])
    if origin is Annotated:
        converted, rule = convert(key, value, arguments[0]), arguments[1]
        if not rule.holds(converted):
            raise InputError(f"{key} must be {rule.wording}, not {value}.")
        return converted
    if origin is Literal:
        if (choice := str(value).strip().lower()) not in arguments:
            raise InputError(f"{key} must be one of {', '.join(arguments)}, not {value!r}.")
        return choice
    if origin is tuple:
        if isinstance(value, str):
            value = [part for part in value.strip("[]() ").split(",") if part.strip()]
        return tuple(
            convert(key, item, arguments[0]) for item in (value if isinstance(value, Iterable) else [value])
        )
    if kind is bool:
        if (truth := _BOOLEANS.get(str(value).strip().lower())) is None:
            raise InputError(f"{key} must be true or false, not {value!r}.")
        return truth
    if kind in (int, float):
        return _number(key, value, kind)
    if kind is str and not isinstance(value, str | os.PathLike):
        raise InputError(f"{key} must be text, not {value!r}.")
    return str(value) if kind is str else value


def _number(key: str, value: Any, kind: type) -> float | int:
    wanted = "a whole number" if kind is int else "a number such as 0.03 or 8/255"
    try:
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise ValueError
        if kind is int and str(value).strip().isdecimal():
            return int(value)  # type: ignore[arg-type]
        above, slash, below = str(value).partition("/")
        number = float(above) / float(below) if slash else float(value)
        if not math.isfinite(number) or kind(number) != number:
            raise ValueError
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{key} must be {wanted}, not {value!r}.") from None
    return kind(number)


def in_255ths(value: float) -> str:
    """8/255 for a whole number of grey levels, else the plain number."""
    levels = value * 255
    return f"{round(levels)}/255" if 0 < value < 1 and abs(levels - round(levels)) < 1e-9 else f"{value:g}"
