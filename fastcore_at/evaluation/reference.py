"""Runs AutoAttack's reference code: the authors' package if it is installed, else its repackaging."""

import contextlib
import importlib
import importlib.metadata
import json
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor, nn

from fastcore_at.attacks import Threat
from fastcore_at.attacks.losses import DLR_CLASSES
from fastcore_at.errors import FastcoreError, InputError, is_out_of_memory
from fastcore_at.evaluation.names import STANDARD
from fastcore_at.evaluation.recording import frozen
from fastcore_at.evaluation.suites import target_count

OFFICIAL, REPACKAGED = "autoattack", "pyautoattack"


def _package() -> ModuleType:
    for name in (OFFICIAL, REPACKAGED):
        with contextlib.suppress(ImportError):
            # A checkout's folder of that name imports too, and is empty.
            if hasattr(package := importlib.import_module(name), "AutoAttack"):
                return package
    raise InputError(
        f"aa-reference needs the authors' {OFFICIAL} package (fra31/auto-attack), or its repackaging: "
        'pip install "fastcore-at[reference]". aa runs the same suite, and needs neither.'
    )


def describe() -> dict[str, str]:
    """What a paper needs to cite the code."""
    package = _package()
    facts = {"package": package.__name__, "version": getattr(package, "__version__", "unknown")}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        installed = importlib.metadata.distribution(package.__name__)
        facts["version"] = installed.version
        # The official package installs from git, and its version number never changes.
        if origin := json.loads(installed.read_text("direct_url.json") or "{}").get("vcs_info"):
            facts["commit"] = origin["commit_id"]
    return facts


def check_supported(shape: Sequence[int], threat: Threat, classes: int) -> None:
    """The reference fails on these, some only after hours."""
    if classes < DLR_CLASSES:
        problem = f"at least {DLR_CLASSES} classes, and the model has {classes}"
    elif len(shape) != 3:
        problem = f"images of shape (C, H, W), not {tuple(shape)}"
    elif threat.norm == "l2" and not 5 <= shape[1] <= shape[2]:
        problem = f"L2 images at least 5 pixels high and no higher than wide, not {shape[1]} x {shape[2]}"
    else:
        return
    raise InputError(f"aa-reference needs {problem}. Use aa, which has no such limit.")


def attack(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    seed: int,
    classes: int,
    stages: Sequence[str] = STANDARD,
) -> Tensor:
    """The standard suite, or some of its stages, on one batch. An image that it fails on is unchanged."""
    check_supported(x.shape[1:], threat, classes)
    package = _package()
    official = package.__name__ == OFFICIAL

    def logits(images: Tensor) -> Tensor:
        # The reference works in fp32 only.
        return model(images.to(x.dtype)).float()

    with _contained(model):
        suite = package.AutoAttack(
            logits,
            norm=threat.norm.capitalize(),
            eps=threat.eps,
            seed=seed,
            version="standard",
            device=x.device,
            **({"verbose": False} if official else {}),
        )
        suite.attacks_to_run = list(stages)
        suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = target_count(classes)
        try:
            found = suite.run_standard_evaluation(
                x.float().contiguous(), y, **{"bs" if official else "batch_size": len(x)}
            )
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise FastcoreError(f"{package.__name__} cannot attack this model: {error}") from error
    return (found if official else found[0]).detach().to(x.dtype)


@contextlib.contextmanager
def _contained(model: nn.Module) -> Iterator[None]:
    """The reference fills the weights' gradients, prints, reseeds every device and stops a debugger."""
    trace, devices = sys.gettrace(), range(torch.cuda.device_count())
    try:
        with frozen(model), contextlib.redirect_stdout(sys.stderr), torch.random.fork_rng(devices):
            yield
    finally:
        sys.settrace(trace)
