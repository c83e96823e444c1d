"""`evaluate`: one whole evaluation, which leaves the caller's model and random state as they were."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from fastcore_at.attacks import Threat
from fastcore_at.engine.inputs import check_types
from fastcore_at.engine.ranks import ALONE, Ranks
from fastcore_at.engine.trials import generator_states, restore_generators
from fastcore_at.evaluation import reference
from fastcore_at.evaluation.evaluator import Evaluator, OnProgress
from fastcore_at.evaluation.judge import Images, Judge, device_of
from fastcore_at.evaluation.ledger import open_ledger
from fastcore_at.evaluation.names import REFERENCE, attack_names
from fastcore_at.evaluation.protocol import read_protocol
from fastcore_at.evaluation.results import Evaluation
from fastcore_at.models.modules import check_module

logger = logging.getLogger("fastcore_at")


def evaluate(
    model: nn.Module,
    x: Tensor | Images,
    y: Tensor,
    attacks: str | Iterable[str] = ("clean", "pgd-10"),
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    step_size: float | str | None = None,
    restarts: int = 1,
    seed: int = 0,
    batch_size: int | None = None,
    precision: str = "auto",
    keep_examples: bool = False,
    resume: str | Path | None = None,
    on_progress: OnProgress = lambda progress: None,
    ranks: Ranks = ALONE,
) -> Evaluation:
    """Score `model` on images `x` in [0, 1]. Its mode, gradients and statistics are left as they were.

    eps defaults to 8/255 (0.5 for L2) and the step to eps/4. `restarts` is for single attacks: the suites
    keep their one. `precision` is that of the search; every score is taken on the plain model, in fp32.
    Progress is saved in the file `resume`, and taken up from there. The file is left in place.
    `ranks`, given the same model and samples, divide the work. Each then has its own `resume` file.
    """
    check_module(model)
    names = attack_names(attacks)
    package = reference.describe() if REFERENCE in names else None
    y = torch.as_tensor(y, device="cpu")
    if not isinstance(x, Images):
        x = x.detach() if isinstance(x, Tensor) else torch.as_tensor(x, device="cpu")
        check_types(x, y)
    shape = x[torch.zeros(1, dtype=torch.int64, device=x.device)].shape[1:]
    if resume is not None and not ranks.leads:
        resume = f"{resume}-{ranks.rank}"
    given = {"eps": eps, "norm": norm, "step_size": step_size, "restarts": restarts, "seed": seed}
    protocol = read_protocol({**given, "batch_size": batch_size, "precision": precision}, shape.numel())

    with own_random_numbers(protocol.seed, device_of(model, x)):
        judge = Judge(model, x, y)
        if package:
            reference.check_supported(shape, Threat(protocol.eps, protocol.norm), judge.classes)
        evaluator = Evaluator(judge, protocol, ranks=ranks)
        ledger = open_ledger(resume, judge, evaluator.protocol, keep_examples)
        early = [] if names == ["clean"] else said(evaluator.doubts())
        result = evaluator.run(names, ledger, on_progress)
    return dataclasses.replace(result, warnings=early + said(result.warnings), reference=package)


def said(warnings: list[str]) -> list[str]:
    for warning in warnings:
        logger.warning("%s", warning)
    return warnings


@contextlib.contextmanager
def own_random_numbers(seed: int, device: torch.device) -> Iterator[None]:
    """Our attacks draw nothing from PyTorch, but a model may, and the reference reseeds it."""
    states = generator_states(device)
    try:
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
    finally:
        restore_generators(states, device)
