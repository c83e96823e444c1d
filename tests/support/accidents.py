"""What can befall a process of `children`. Each function here returns something for it to call first."""

import contextlib
import ctypes
import functools
import itertools
import json
import os
import pkgutil
import resource
import signal
import sys
from pathlib import Path

import torch

import fastcore_at
from fastcore_at.engine.engine import Engine

_PACKAGE = str(Path(fastcore_at.__file__).parent)
_MOST_BYTES = resource.getrlimit(resource.RLIMIT_FSIZE)[1]


def _run(name, *arguments):
    globals()[name].__wrapped__(*arguments)


def later(function):
    """Calling the result only packs the arguments, in a form that can be pickled."""
    return functools.wraps(function)(
        lambda *arguments: functools.partial(_run, function.__name__, *arguments)
    )


@later
def signals(*numbers):
    for number in numbers:
        signal.raise_signal(number)


@later
def garbles_a_ctrl_c():
    """As PyTorch does, if one comes while it imports NumPy."""
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    raise RecursionError


@later
def raises(error):
    raise error


@later
def allocates_too_much(library):
    """For real, under a limit on the address space."""
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + 2**30,) * 2)
    {"torch": torch.empty, "python": bytearray}[library](2**33)


@later
def at_call(name, count, accident):
    """Before call `count` (from 0; None is each) of the function MODULE:OWNER.NAME or MODULE:NAME."""
    module, _, path = name.partition(":")
    inner, _, attribute = path.rpartition(".")
    owner, calls = pkgutil.resolve_name(f"{module}:{inner}"), itertools.count()
    original = getattr(owner, attribute)

    def unlucky(*arguments, **options):
        if count in (None, next(calls)):
            accident()
        return original(*arguments, **options)

    setattr(owner, attribute, unlucky)


@later
def at_write(name, count, accident):
    """As the `count`th new version of a file whose name holds `name` is opened."""
    writes = itertools.count()

    def hook(event, arguments):
        is_write = event == "open" and "w" in (arguments[1] or "") and ".partial" in str(arguments[0])
        if is_write and name in Path(arguments[0]).name and next(writes) == count:
            accident()

    sys.addaudithook(hook)


@later
def disk_fills(room=40):
    """For real: no file can grow past `room` bytes. Until the process ends, but for its last words."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, _MOST_BYTES))
    write = sys.stderr.write

    def spared(text):
        resource.setrlimit(resource.RLIMIT_FSIZE, (_MOST_BYTES, _MOST_BYTES))
        written = write(text)
        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, _MOST_BYTES))
        return written

    sys.stderr.write = spared


@later
def killed_after(size):
    """SIGKILL, once a write has put `size` bytes into its file."""
    signal.signal(signal.SIGXFSZ, lambda *_: signal.raise_signal(signal.SIGKILL))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, _MOST_BYTES))


@later
def without_privileges():
    """Root ignores permissions, unless it gives up its capabilities."""
    version_3, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(version_3, none) == 0


@later
def output_to(stream, target):
    """`target` is a device, "pipe" for one without a reader, or "terminal" for one that has hung up."""
    if target in ("pipe", "terminal"):
        other_end, own = os.pipe() if target == "pipe" else os.openpty()
        os.close(other_end)
    else:
        own = os.open(target, os.O_WRONLY)
    os.dup2(own, stream)


@later
def saves_every_epoch():
    """Whether an epoch's end is saved otherwise depends on the clock."""
    sys.modules["fastcore_at.training.loop"]._SAVING_SHARE = float("inf")


@later
def counts_moments(fatal, record=None):
    """A moment is a call of one of our functions, or an operation on a file, in the named stage of a run.

    SIGKILL comes at `fatal`: a stage and a number. Or the number of moments in each stage goes to `record`.
    """
    counts, stage = {}, ["start-up"]
    stages = {"_train_epoch": "steps", "_inspect": "validation"}

    def moment(name):
        counts[name] = counts.get(name, 0) + 1
        if (name, counts[name]) == fatal:
            signal.raise_signal(signal.SIGKILL)

    def on_call(frame, event, argument):
        if frame.f_code.co_filename.startswith(_PACKAGE):
            stage[0] = stages.get(name := frame.f_code.co_name, stage[0])
            loop = frame.f_locals["self"] if frame.f_code.co_qualname == "Loop._save" else None
            if loop and len(loop._state.log.rows) == loop._settings.epochs:
                stage[0] = "final save"
            moment(stage[0])
            if name == "_say_result" and record:
                Path(record).write_text(json.dumps(counts))

    def on_file(event, arguments):
        if event in ("open", "os.rename", "os.remove") and ".partial" in str(arguments[0]):
            moment("final files" if stage[0] == "final save" else "files")

    sys.addaudithook(on_file)
    sys.settrace(on_call)


@later
def weight_turns_nan(step):
    take_step = Engine._take_step

    def unlucky(engine, *arguments):
        if engine.steps == step:
            next(engine.model.parameters()).data[0] = torch.nan
        take_step(engine, *arguments)

    Engine._take_step = unlucky
