import shlex

import numpy as np
import pytest

from fastcore_at.cli import main
from tests.support.tiny import stripes


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line. An exception, which users would see as a traceback, fails the test."""
    monkeypatch.chdir(tmp_path)
    data = stripes()
    np.savez(
        "set.npz",
        x_train=data.images,
        y_train=data.labels,
        x_test=data.images[:20] // 2,
        y_test=data.labels[:20],
    )

    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(shlex.split(line))
        return exit.value.code, *capsys.readouterr()

    return run
