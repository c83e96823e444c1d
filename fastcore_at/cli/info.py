"""`fastcore-at methods` and `fastcore-at doctor`."""

import dataclasses
import json
import textwrap
from typing import Annotated, Any

from typer import Exit, Option, echo

from fastcore_at.options import in_255ths


def methods(as_json: Annotated[bool, Option("--json", help="Print a JSON list.")] = False) -> None:
    """List the training methods, with their options and defaults."""
    from fastcore_at.methods import METHODS

    listed: list[dict[str, Any]] = [
        {
            "name": name,
            "summary": cls.summary,
            "paper": cls.paper,
            "passes": dict(
                zip(("forward", "input_gradient", "weight_gradient"), cls().passes(), strict=True)
            ),
            "options": dataclasses.asdict(cls()),
            "recipe": cls.recipe,
            "presets": cls.presets,
        }
        for name, cls in METHODS.items()
    ]
    echo(json.dumps(listed) if as_json else "\n\n".join(map(_as_text, listed)))


def _as_text(method: dict[str, Any]) -> str:
    passes = ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in method["passes"].items())
    options = {**method["options"], "eps": in_255ths(method["options"]["eps"])}
    assignments = " ".join(f"{key}={str(value).lower()}" for key, value in options.items())
    body = (method["paper"], f"passes: {passes}", *textwrap.wrap(assignments, 100, break_on_hyphens=False))
    return "\n  ".join((f"{method['name']}: {method['summary']}", *body))


def doctor(
    model: Annotated[str, Option(help="The model to take steps with.")] = "resnet8",
    image_size: int = 32,
    device: str = "auto",
) -> None:
    """Check the kernels and graph capture on this machine, and say which paths are live."""
    from fastcore_at.engine.diagnosis import diagnose
    from fastcore_at.engine.precision import choose_device

    failed = False
    for finding in diagnose(choose_device(device), model, image_size):
        echo(f"{finding.subject:<18} {'FAILED: ' * finding.failed}{finding.status}")
        failed |= finding.failed
    raise Exit(int(failed))
