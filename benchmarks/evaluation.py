"""Times our AutoAttack beside the reference code, on one model in one process, and compares survivors."""

import argparse
import sys
import time
from pathlib import Path

from torch import Tensor, nn

from benchmarks import made_up
from benchmarks.arguments import positive, report_parser
from benchmarks.reference_suite import Reference
from benchmarks.report import Entry, Report, recording_failure
from benchmarks.targets import evaluation_targets
from benchmarks.timing import seconds
from fastcore_at.attacks import Threat
from fastcore_at.errors import InputError
from fastcore_at.evaluation import Progress, evaluate, reference
from fastcore_at.options import NonNegative, convert
from fastcore_at.training.assessment import training_threat
from fastcore_at.training.splits import as_tensors
from fastcore_at.training.subject import open_subject

# The model and the number of images, without options.
_DEFAULTS = {"cpu": ("resnet8", 32), "cuda": ("resnet18", 1000)}


def make_parser() -> argparse.ArgumentParser:
    parser = report_parser("evaluation", __doc__)
    add = parser.add_argument
    add("--checkpoint", type=Path, metavar="RUN|FILE", help="default: a model trained on made-up images")
    add("--data", metavar="SOURCE", help="default: the run's test set")
    add("--model", help="default: the checkpoint's, else resnet8 on the CPU and resnet18 on a GPU")
    add("--normalization", help="of another project's checkpoint")
    add("--samples", type=positive, help="default: 32 on the CPU, 1000 on a GPU")
    add("--reference-samples", type=int, metavar="N", help="give the reference only the first N; 0 skips it")
    add("--batch-size", type=positive, help="ours")
    add("--reference-batch-size", type=positive, help="default: the fastest of several")
    add("--precision", default="auto", choices=("auto", "fp32", "fp16", "bf16"), help="of our search")
    add("--norm", choices=("linf", "l2"), help="default: that of training")
    add("--eps", help="default: that of training")
    add("--seed", type=int, default=0)
    return parser


def _problem(options: argparse.Namespace) -> tuple[nn.Module, Tensor, Tensor, Threat, Entry]:
    name, samples = _DEFAULTS[options.device.type]
    samples, card = options.samples or samples, None
    if options.checkpoint is None:
        if options.data or options.normalization:
            raise InputError("--data and --normalization go with --checkpoint")
        model, x, y = made_up.make(options.model or name, samples, options.device)
        facts = {"model": options.model or name, "data": "made-up data"}
    else:
        given = {key: getattr(options, key) for key in ("model", "normalization", "data")}
        subject = open_subject(options.checkpoint, **given, samples=samples, device=str(options.device))
        model, (x, y), card = subject.model, as_tensors(subject.images), subject.card
        facts = {key: subject.facts[key] for key in ("model", "data", "method", "epoch")}
    threat = training_threat(card, options.norm)
    if options.eps is not None:
        threat["eps"] = convert("eps", options.eps, NonNegative)
    return model, x, y, Threat(**threat), {**facts, **threat, "shape": list(x.shape[1:])}


class _Laps:
    """Notes in an entry when each stage ended, and how many survived it."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._began = entry, time.perf_counter()
        self._stages = entry["stages"] = []

    def note(self, stage: str, survivors: int) -> None:
        if not self._stages or self._stages[-1]["stage"] != stage:
            print(f"{self._entry['name']}: {stage}", file=sys.stderr, flush=True)
            self._stages.append({"stage": stage})
        earlier = sum(lap["seconds"] for lap in self._stages[:-1])
        self._stages[-1].update(seconds=time.perf_counter() - self._began - earlier, survivors=survivors)

    def stop(self, alive: Tensor) -> Tensor:
        spent = time.perf_counter() - self._began
        self._entry.update(seconds=spent, ms_an_image=1e3 * spent / len(alive), survivors=int(alive.sum()))
        return alive


def _ours(
    model: nn.Module, x: Tensor, y: Tensor, threat: Threat, options: argparse.Namespace, entry: Entry
) -> Tensor:
    settings = {key: getattr(options, key) for key in ("seed", "batch_size", "precision")}
    settings |= {"eps": threat.eps, "norm": threat.norm}
    entry["start_up_s"] = seconds(lambda: evaluate(model, x, y, "pgd-1", **settings), options.device)
    laps = _Laps(entry)

    def on_progress(now: Progress) -> None:
        laps.note(now.stage, now.survivors)

    result = evaluate(model, x, y, "aa", **settings, on_progress=on_progress)
    entry.update(
        batch_size=result.protocol.batch_size, how=result.protocol.precision, warnings=result.warnings
    )
    return laps.stop(result.correct["aa"])


def _theirs(
    model: nn.Module, x: Tensor, y: Tensor, threat: Threat, options: argparse.Namespace, entry: Entry
) -> Tensor:
    x, y, count = x.to(options.device).contiguous(), y.to(options.device), entry["samples"]
    began = time.perf_counter()
    suite = Reference(model, x, options.reference_batch_size)
    entry.update(start_up_s=time.perf_counter() - began, batch_size=suite.batch_size, how=suite.layout)
    laps = _Laps(entry)
    for stage, alive in suite.run(x[:count], y[:count], threat, options.seed):
        laps.note(stage, int(alive.sum()))
    laps.stop(alive)
    entry["full_batch_gain"] = suite.gain_from(entry["survivors"], entry["survivors"] * len(x) // count)
    return alive


def _compare(ours: Entry, theirs: Entry, our_alive: Tensor, their_alive: Tensor) -> Entry:
    """Rates an image, with the reference credited for the fuller batches that all the images would give."""
    shared = our_alive[: len(their_alive)]
    return {
        "speed_up": theirs["ms_an_image"] / theirs["full_batch_gain"] / ours["ms_an_image"],
        "shared_samples": len(shared),
        "survive_only_ours": int((shared & ~their_alive).sum()),
        "survive_only_reference": int((their_alive & ~shared).sum()),
    }


def main(argv: list[str]) -> Entry:
    parser = make_parser()
    options = parser.parse_args(argv)
    if (options.reference_samples or 0) < 0:
        parser.error("--reference-samples must be at least 0")
    try:
        citation = reference.describe() if options.reference_samples != 0 else None
        model, x, y, threat, facts = _problem(options)
    except InputError as error:
        parser.error(str(error))
    report = Report("evaluation", argv, options.device, options.json)
    ours: Entry = {"name": "ours", "samples": len(x)}
    result: Entry = {"name": "aa", **facts, "contenders": [ours], "targets": []}
    report.add(result)
    with recording_failure(ours):
        our_alive = _ours(model, x, y, threat, options, ours)
    # The reference is slow, and a time limit may end it.
    report.save()
    if citation:
        count = min(options.reference_samples or len(x), len(x))
        theirs: Entry = {"name": f"{citation['package']} {citation['version']}", "samples": count}
        result["contenders"].append(theirs)
        with recording_failure(theirs):
            their_alive = _theirs(model, x, y, threat, options, theirs)
            if "error" not in ours:
                result |= _compare(ours, theirs, our_alive, their_alive)
    result["targets"] = evaluation_targets(result, on_gpu=options.device.type == "cuda")
    return report.finish()
