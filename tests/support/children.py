"""Real command lines in real processes, forked from one that has PyTorch warm, so that each costs little."""

import multiprocessing
import multiprocessing.forkserver
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

ROOT = Path(__file__).parents[2]
_CONTEXT = multiprocessing.get_context("forkserver")


class Ending(NamedTuple):
    code: int
    printed: str
    said: str

    @property
    def error(self):
        """The one line of a command that failed as it should."""
        assert self.code != 0 and "Traceback" not in self.said, self.said
        (line,) = (line for line in self.said.splitlines() if line.lower().startswith("error: "))
        assert self.said.endswith(line + "\n"), self.said
        return line


def _main(line, accidents, folder, streams):
    from fastcore_at.cli import main

    os.chdir(folder)
    for number in (1, 2):
        os.dup2(os.open(f"{streams}/{number}", os.O_WRONLY), number)
    for accident in accidents:
        accident()
    main(line.split())


class Child:
    """Each of `accidents` is called in the child first, and so must be picklable."""

    def __init__(self, line, *accidents):
        _CONTEXT.set_forkserver_preload(["tests.support.warm"])
        own = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        with mock.patch.dict(os.environ, own | {"TRITON_INTERPRET": "0"}):
            multiprocessing.forkserver.ensure_running()
        self._streams = tempfile.TemporaryDirectory()
        self._files = [Path(self._streams.name, number) for number in "12"]
        for file in self._files:
            file.touch()
        self.process = _CONTEXT.Process(target=_main, args=(line, accidents, Path.cwd(), self._streams.name))
        # Or the child would run pytest's own script again.
        with mock.patch.dict(sys.modules, __main__=type(sys)("__main__")):
            self.process.start()

    def wait(self):
        with self._streams:
            self.process.join(300)
            hangs = self.process.is_alive()
            self.process.kill()
            ending = Ending(self.process.exitcode, *(file.read_text() for file in self._files))
        assert not hangs, ending.said
        return ending


def command(line, *accidents):
    return Child(line, *accidents).wait()


def succeeds(line, *accidents):
    ending = command(line, *accidents)
    assert ending.code == 0 and "Traceback" not in ending.said, ending.said
    return ending
