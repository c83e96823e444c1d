"""Typed options: turns text, TOML values and keywords into the fields of a dataclass."""

import dataclasses
import difflib
import math
import numbers
import os
import re
import types
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from fastcore_at.errors import InputError


class Rule(NamedTuple):
    holds: Callable[[float], bool]
    wording: str


Positive = Annotated[float, Rule(lambda value: value > 0, "above 0")]
NonNegative = Annotated[float, Rule(lambda value: value >= 0, "at least 0")]
Share = Annotated[float, Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")]
Count = Annotated[int, Rule(lambda value: 1 <= value < 2**31, "at least 1 and below 2**31")]
Whole = Annotated[int, Rule(lambda value: 0 <= value < 2**63, "at least 0 and below 2**63")]
Name = Annotated[str, "in any letter case"]

# A comma that is not inside brackets, so that a value may be a list.
_BETWEEN_VALUES = re.compile(r",(?![^\[(]*[\])])")
# What other libraries call our options.
_OTHER_WORDS = {
    "epsilon": "eps",
    "beta": "kl_weight",
    "learning_rate": "lr",
    **dict.fromkeys(("alpha", "step_size"), "step_scale, in units of eps: 0.25 for 2/255 at 8/255"),
    **dict.fromkeys(("num_steps", "perturb_steps", "attack_iters"), "steps"),
}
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
    if kind == "option" and _OTHER_WORDS.get(name, "").partition(",")[0] in known:
        return InputError(f"Unknown option {name!r}. Here that is {_OTHER_WORDS[name]}.")
    own = ", or your own MODULE:CLASS" if kind == "method" else ""
    hint = _suggestion(name, known) or f" Choose from: {', '.join(known)}{own}."
    return InputError(f"Unknown {kind} {name!r}.{hint}")


def _suggestion(name: str, known: Iterable[str]) -> str:
    spellings = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), spellings, n=1)
    return f" Did you mean {spellings[close[0]]}?" if close else ""


def check_owners(
    keys: Iterable[str], method: str, fixed: Container[str], options: Mapping[str, Container[str]]
) -> None:
    """For `keys` that `method` lacks: say so, if it fixes one or if one is among other methods' `options`."""
    for key in sorted(keys):
        if key in fixed:
            raise InputError(f"{key} is not an option of this method: its definition fixes it.")
        if owners := [name for name in options if key in options[name]]:
            raise InputError(f"{key} is not an option of {method}, but of {', '.join(owners)}.")


def check_eps(eps: float, diameter: float = 1) -> None:
    """Refuse an eps that reaches right across the space of images."""
    if eps >= diameter:
        raise InputError(
            f"eps {eps:g} would allow any image, since pixels lie in [0, 1]. Did you mean {eps:g}/255?"
        )


def convert_all(values: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    for key in values:
        if key not in kinds:
            raise unknown("option", key, kinds)
    return {key: convert(key, value, kinds[key]) for key, value in values.items()}


def convert(key: str, value: Any, kind: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return None if value is None else convert(key, value, arguments[0])
    if kind is Name:
        return plain_name(convert(key, value, str))
    if origin is Annotated:
        converted, rule = convert(key, value, arguments[0]), arguments[1]
        if not rule.holds(converted):
            raise InputError(f"{key} must be {rule.wording}, not {value}.")
        return converted
    if origin is Literal:
        if (choice := str(value).strip().lower()) not in arguments:
            hint = _suggestion(choice, arguments)
            raise InputError(f"{key} must be one of {', '.join(arguments)}, not {value!r}.{hint}")
        return choice
    if origin is tuple:
        if isinstance(value, str):
            value = [part for part in value.strip("[]() ").split(",") if part.strip()]
        # An array with no dimensions claims to be iterable.
        is_many = isinstance(value, Iterable) and getattr(value, "ndim", None) != 0
        return tuple(convert(key, item, arguments[0]) for item in (value if is_many else [value]))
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
    except (ValueError, ArithmeticError):
        raise InputError(f"{key} must be {wanted}, not {value!r}.") from None
    return kind(number)


def plain_name(name: str) -> str:
    """As our own names are written. One with a colon or a dot is somebody else's, and stays as it is."""
    return name if ":" in name or "." in name else name.strip().lower().replace("_", "-")


def listed(key: str, values: Any) -> list[Any]:
    """From text with commas, a collection or one value; each once."""
    if isinstance(values, str):
        values = [part.strip() for part in _BETWEEN_VALUES.split(values) if part.strip()]
    found = list(values) if isinstance(values, Iterable) else [values]
    if not found:
        raise InputError(f"{key} needs at least one value.")
    return [value for place, value in enumerate(found) if value not in found[:place]]


def check_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|(cpu|cuda)(:[0-9]+)?", name):
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")


def in_255ths(value: float) -> str:
    """8/255 for a whole number of grey levels, else the plain number."""
    levels = value * 255
    return f"{round(levels)}/255" if 0 < value < 1 and abs(levels - round(levels)) < 1e-9 else f"{value:g}"
