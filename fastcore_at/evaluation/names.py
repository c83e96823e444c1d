"""The names of evaluation's attacks. The command line reads them before PyTorch is imported."""

import re
from collections.abc import Iterable

from fastcore_at.errors import InputError

REFERENCE = "aa-reference"
STANDARD = ("apgd-ce", "apgd-t", "fab-t", "square")
SUITES = {"aa": STANDARD, "aa-quick": STANDARD[:2]}
MOST_STEPS = 1_000_000
_PAPER = ("clean", "pgd-10", "pgd-20", "pgd-50", "cw-20", "aa")
_FIXED = ("clean", "fgsm", *STANDARD, *SUITES, REFERENCE)


def attack_names(attacks: str | Iterable[str]) -> list[str]:
    """The valid names in a list, or in text with commas, once each, with "paper" spelt out."""
    given = [
        str(name).strip().lower() for name in (attacks.split(",") if isinstance(attacks, str) else attacks)
    ]
    names = [part for name in given if name for part in (_PAPER if name == "paper" else [name])]
    for name in names or [""]:
        if stepped := re.fullmatch(r"(?:pgd|cw)-(0|[1-9][0-9]*)", name):
            if not 1 <= float(stepped[1]) <= MOST_STEPS:
                raise InputError(f"The attack {name} must take from 1 to {MOST_STEPS:,} steps.")
        elif name not in _FIXED:
            known = ", ".join((*_FIXED, "paper"))
            raise InputError(f"Unknown attack {name!r}. Use {known}, or pgd-N or cw-N, such as pgd-10.")
    return list(dict.fromkeys(names))
