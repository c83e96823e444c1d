"""The one way in which all of a sweep's cells are scored."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastcore_at.attacks import DEFAULT_EPS
from fastcore_at.errors import InputError
from fastcore_at.evaluation import attack_names, reference
from fastcore_at.evaluation.names import REFERENCE
from fastcore_at.evaluation.protocol import read_protocol
from fastcore_at.options import Count, convert
from fastcore_at.reporting.manifest import Scoring
from fastcore_at.training.sweeps.checks import Preview

_USUAL_ATTACKS = ("clean", "pgd-10")


def choose_scoring(
    given: Mapping[str, Any],
    earlier: Mapping[str, Any],
    previews: Sequence[Preview],
    unvaried: Callable[[], Preview],
) -> Scoring:
    """The user's choices, then the `earlier` ones of the folder or the recipe, then the threat of training.

    Where cells train at several eps, that is the eps of `unvaried`: a row that is given none.
    """
    earlier = dict(earlier)
    if "norm" in given and given["norm"] != earlier.get("norm", "linf"):
        earlier.pop("eps", None)
        earlier.pop("step_size", None)
    chosen = {**earlier, **given}
    norms = sorted({preview.method.norm for preview in previews})
    if "norm" not in chosen and len(norms) > 1:
        raise InputError("The cells train in linf and in l2, but are scored in one. Give --eval-norm.")
    norm = convert("eval_norm", chosen.get("norm", norms[0]), str)
    if "eps" not in chosen:
        radii = {preview.method.eps for preview in previews if preview.method.norm == norm}
        if len(radii) > 1:
            usual = unvaried().method
            radii = {usual.eps} if usual.norm == norm else set()
        chosen["eps"] = radii.pop() if radii else DEFAULT_EPS.get(norm)
    threat = {"eps": chosen["eps"], "norm": norm, "step_size": chosen.get("step_size")}
    protocol = read_protocol(threat, min(math.prod(preview.shape) for preview in previews))
    attacks = attack_names(chosen.get("attacks", _USUAL_ATTACKS))
    if REFERENCE in attacks:
        reference.describe()
    scoring = Scoring(
        attacks, protocol.eps, protocol.norm, convert("samples", chosen.get("samples"), Count | None)
    )
    # A step that follows eps is left open, so that it follows a later eps too.
    usual_step = protocol.step_size == protocol.eps / 4
    return scoring if usual_step else dataclasses.replace(scoring, step_size=protocol.step_size)


def same_scores(first: Scoring, second: Scoring) -> bool:
    first, second = (dataclasses.replace(each, attacks=sorted(each.attacks)) for each in (first, second))
    return first == second
