"""Times each command and Python entry point from a new process, as a user waits for it."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.arguments import add_names, positive, report_parser
from benchmarks.report import Entry, Report, recording_failure
from benchmarks.targets import quick_answer_target
from benchmarks.timing import quantiles


class Size(NamedTuple):
    images: int
    shape: tuple[int, int, int]
    classes: int
    model: str


# Unlike any set that the engine was tuned on.
SIZES = {"small": Size(600, (20, 20, 1), 3, "resnet8"), "large": Size(12_000, (40, 40, 3), 37, "resnet8")}

_OURS, _STOCK = "-m fastcore_at", "-m benchmarks.stock.script"
_SET_UP = (
    "import numpy, torch, fastcore_at as fat; set = numpy.load('set.npz'); "
    "model = fat.load('run').to('{device}'); y = torch.tensor(set['y_test']).to('{device}'); "
    "x = torch.tensor(set['x_test']).to('{device}').permute(0, 3, 1, 2) / 255"
)
_TRAINING = "--ffcv set.beton --model {model} --epochs 1 --device {device}"


def _python(code: str) -> str:
    return f"-c {shlex.quote(f'{_SET_UP}; {code}')}"


QUICK = {
    "--help": f"{_OURS} --help",
    "methods": f"{_OURS} methods",
    "recipes": f"{_OURS} recipes",
    "a mistyped option": f"{_OURS} train --ffcv set.beton --set smothing=0.1",
}
# In this order, since each needs what the ones before it wrote.
CASES = QUICK | {
    "import torch": "-c 'import torch'",
    "pack": f"{_OURS} pack set.npz set.beton",
    "train": f"{_OURS} train {_TRAINING} --test-data set.npz --out run",
    "stock train": f"{_STOCK} train set.npz {{model}} {{device}}",
    "train, when finished": f"{_OURS} train {_TRAINING} --test-data set.npz --out run",
    "eval": f"{_OURS} eval run --device {{device}}",
    "stock eval": f"{_STOCK} eval set.npz {{model}} {{device}} run/best.safetensors",
    "export": f"{_OURS} export run model.pt2",
    "sweep": f"{_OURS} sweep {_TRAINING} --test-data set.npz --seeds 0,1 --out table",
    "report": f"{_OURS} report table",
    "report, html": f"{_OURS} report table --format html --device {{device}}",
    "doctor": f"{_OURS} doctor --device {{device}}",
    "fat.load": _python("pass"),
    "fat.evaluate": _python("fat.evaluate(model, x, y, 'clean,pgd-10')"),
    "fat.accelerate": _python("fat.accelerate(model)(x[:128])"),
    "fat.make_loss": _python("fat.make_loss(model.train(), 'trades')(x[:128], y[:128]).backward()"),
    "fat.make_step": _python(
        "fat.make_step(model.train(), torch.optim.SGD(model.parameters(), 0.1))(x[:128], y[:128])"
    ),
}


def _write_set(path: Path, size: Size) -> None:
    """Each class has a colour and a texture, so that some images resist the whole attack."""
    random = np.random.default_rng(0)
    arrays: dict[str, np.ndarray] = {}
    height, width, channels = size.shape
    looks = random.normal(0, 30, (size.classes, 1, 1, channels))
    looks = looks + np.tile(
        random.normal(0, 30, (size.classes, 4, 4, channels)), (height // 4, width // 4, 1)
    )
    for split, count in (("train", size.images), ("test", size.images // 6)):
        labels = random.integers(size.classes, size=count)
        pixels = 128 + looks[labels] + random.normal(0, 20, (count, *size.shape))
        arrays |= {f"x_{split}": pixels.clip(0, 255).astype(np.uint8), f"y_{split}": labels}
    np.savez(path, allow_pickle=False, **arrays)


def _seconds(name: str, line: str, folder: str) -> float:
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *shlex.split(line)], cwd=folder, env=environment, capture_output=True, text=True
    )
    elapsed = time.perf_counter() - start
    if "Did you mean" not in done.stderr if name == "a mistyped option" else done.returncode:
        raise RuntimeError(done.stderr[-300:])
    return elapsed


def _measure(size: Size, device: str, rounds: int) -> list[Entry]:
    entries: dict[str, Entry] = {name: {"name": name} for name in CASES}
    times = defaultdict(list)
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            _write_set(Path(folder, "set.npz"), size)
            for name, line in CASES.items():
                with recording_failure(entries[name]):
                    times[name].append(_seconds(name, line.format(model=size.model, device=device), folder))
    for name in (name for name in times if times[name]):
        entries[name]["seconds"] = quantiles(times[name])
    return list(entries.values())


def main(argv: list[str]) -> Entry:
    parser = report_parser("commands", __doc__)
    add_names(parser, "--sizes", SIZES)
    parser.add_argument("--rounds", type=positive, default=3, help="default: %(default)s")
    options = parser.parse_args(argv)
    report = Report("commands", argv, options.device, options.json)
    for name in options.sizes:
        entries = _measure(SIZES[name], options.device.type, options.rounds)
        quick = (entry for entry in entries if entry["name"] in QUICK and "seconds" in entry)
        targets = [quick_answer_target(entry) for entry in quick]
        report.add({"name": name, **SIZES[name]._asdict(), "commands": entries, "targets": targets})
    return report.finish()
