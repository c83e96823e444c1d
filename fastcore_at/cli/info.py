"""`fastcore-at methods` and `fastcore-at doctor`."""

import json
import textwrap
from typing import Annotated, Any

from typer import Argument, Exit, Option, echo

from fastcore_at.cli import catalogue
from fastcore_at.cli.typos import check_options
from fastcore_at.options import in_255ths


def methods(
    name: Annotated[
        str | None, Argument(help="Only this one, with its options' choices. It may be MODULE:CLASS.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """List the training methods, with their options and defaults."""
    listed = [_entry(name)] if name else list(catalogue.methods().values())
    echo(json.dumps(listed) if as_json else "\n\n".join(_as_text(each, bool(name)) for each in listed))


def _entry(name: str) -> catalogue.Entry:
    if ":" not in name:
        return catalogue.method(name)

    from fastcore_at.cli.cataloguing import describe
    from fastcore_at.methods import find_method

    return describe(name, find_method(name))


def _as_text(method: catalogue.Entry, with_choices: bool) -> str:
    passes = ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in method["passes"].items())
    options = {**method["options"], "eps": in_255ths(method["options"]["eps"])}
    rows = {
        "paper": method["paper"],
        "passes": passes,
        "recipe": _assignments(method["recipe"]),
        "options": _assignments(options),
        "choices": " ".join(f"{key}={'|'.join(each)}" for key, each in method["choices"].items())
        * with_choices,
        "note": method["guesses"],
    }
    wrapper = textwrap.TextWrapper(
        110, initial_indent="  ", subsequent_indent=" " * 11, break_on_hyphens=False
    )
    body = (wrapper.fill(f"{label + ':':<9}{text}") for label, text in rows.items() if text)
    return "\n".join((f"{method['name']}: {method['summary']}", *body))


def _assignments(values: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, tuple | list):
            return ",".join(map(text, value))
        return f"{value:.4g}" if isinstance(value, float) else str(value).lower()

    return " ".join(f"{key}={text(value)}" for key, value in values.items() if value is not None)


def doctor(
    model: Annotated[str, Option(help="The model to take steps with.")] = "resnet8",
    image_size: int = 32,
    device: str = "auto",
) -> None:
    """Say which fast paths are live on this machine. It checks the kernels and graph capture."""
    check_options(locals())

    from fastcore_at.engine.diagnosis import diagnose
    from fastcore_at.engine.precision import choose_device

    failed = False
    for finding in diagnose(choose_device(device), model, image_size):
        echo(f"{finding.subject:<18} {'FAILED: ' * finding.failed}{finding.status}")
        failed |= finding.failed
    raise Exit(int(failed))
