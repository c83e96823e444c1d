"""Reads bad files in a child process, where a crash, a hang or a huge allocation fails one test and no more.

The child acts as if it were in a container of 512 MiB.
"""

import json
import logging
import os
import resource
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders import BetonFile, LazySet, guards, open_source
from fastcore_at.loaders.folders import scan

MIB = 1 << 20
EDGES = [0, 1, 2, 127, 128, 255, 256, 65535, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1]


def confined(task, timeout=300, **arguments):
    """The task's result, and the child's peak memory in MiB."""
    command = [sys.executable, "-X", "faulthandler", "-m", __name__, task, json.dumps(arguments, default=str)]
    root, environment = Path(__file__).parents[2], os.environ | {"OMP_NUM_THREADS": "1"}
    child = subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, cwd=root, env=environment
    )
    assert child.returncode == 0, f"status {child.returncode}: {child.stderr[-3000:]}"
    return json.loads(child.stdout.splitlines()[-1])


def refusals(sources):
    """For each (source, split), the message that refuses it or that names its skipped files."""
    messages = []
    for source, split in sources:
        try:
            messages.append(" ".join(open_source(source, split).load().skipped))
        except InputError as error:
            messages.append(str(error))
    return messages


def fuzz(source, file, trials, split="train", loader=None, spoils=2):
    """Counts outcomes. One change to `file` may spoil `spoils` samples unseen, where there is no checksum."""
    file = Path(file)
    wanted, sound = _samples(source, split, loader), file.read_bytes()
    random, outcomes = np.random.default_rng(0), Counter()
    places = _places(sound)
    for trial in range(trials):
        content, change = _mutated(sound, int(random.choice(places[trial % 2])), random)
        # A new file, because the last may still be mapped.
        file.unlink()
        file.write_bytes(content)
        try:
            found = _samples(source, split, loader)
        except InputError:
            outcomes["refused"] += 1
            continue
        except BaseException as error:
            raise AssertionError(f"trial {trial}: {change}") from error
        wrong = _count_unlike(found, wanted) if loader else _count_unequal(found, wanted)
        assert wrong <= spoils, f"trial {trial}: {change} changed {wrong} of {len(wanted)} samples"
        outcomes["read"] += 1
    return outcomes


def _count_unequal(found, wanted):
    return max((Counter(found) - Counter(wanted)).total(), (Counter(wanted) - Counter(found)).total())


def _count_unlike(found, wanted):
    """DALI leaves the whole of a damaged batch to our reader, whose pixels differ a little."""
    pairs = zip(found, wanted, strict=True)
    return sum(y != label or np.abs(x - image).mean() > 4 / 255 for (y, x), (label, image) in pairs)


def _places(sound):
    """All but padding, and then only the two ends, where headers and tables lie."""
    used = np.flatnonzero(np.convolve(np.frombuffer(sound, np.uint8) != 0, np.ones(9), "same"))
    return used, np.concatenate([used[:400], used[-400:]])


def _mutated(sound, at, random):
    kind = random.choice(["cut", "bit", "byte", "number", "nudge"], p=[0.1, 0.2, 0.2, 0.3, 0.2])
    if kind == "cut":
        return sound[:at], f"a cut at {at}"
    width = int(random.choice([2, 4, 8])) if kind in ("number", "nudge") else 1
    order = str(random.choice(["little", "big"], p=[0.75, 0.25]))
    old = int.from_bytes(sound[at : at + width], order)
    value = {
        "bit": old ^ 1 << int(random.integers(8)),
        "byte": int(random.integers(256)),
        "number": EDGES[random.integers(len(EDGES))],
        "nudge": old + int(random.choice([-24, -3, -1, 1, 3, 24])),
    }[kind]
    new = (value % 256**width).to_bytes(width, order)
    return (sound[:at] + new + sound[at + width :])[: len(sound)], f"{new.hex()} at {at}"


def _samples(source, split, loader):
    data = open_source(source, split, image_size=16 if loader else None)
    if loader:
        import torch

        from fastcore_at.loaders.feeds import evaluation_batches

        batches = evaluation_batches(data, 16, torch.device("cpu"), loader=loader, workers=1)
        return [(int(y), x.numpy()) for batch in batches for x, y in zip(*batch[:2], strict=True)]
    if source.endswith(".beton"):
        list(BetonFile(source))
    images = map(data.pixels, range(len(data))) if isinstance(data, LazySet) else data.images
    return [(label, image.tobytes()) for label, image in zip(data.labels.tolist(), images, strict=True)]


def _main(task, arguments):
    warnings.simplefilter("ignore")
    logging.disable()
    guards.memory_limit, scan.KEPT_BYTES = lambda: 256 * MIB, 0
    # Only a net. Libraries reserve far more than they touch, so tests judge by the peak.
    if not arguments.get("loader"):
        resource.setrlimit(resource.RLIMIT_AS, (8192 * MIB, 8192 * MIB))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    result = {"fuzz": fuzz, "refusals": refusals}[task](**arguments)
    # ru_maxrss would count the parent's memory at the fork.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    print(json.dumps([result, int(peak.split()[1]) // 1024]))


if __name__ == "__main__":
    _main(sys.argv[1], json.loads(sys.argv[2]))
