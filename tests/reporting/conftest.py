import json
import shutil

import numpy as np
import pytest

import fastcore_at as fat
from fastcore_at.training.assessment import assess
from fastcore_at.training.config_file import write_config
from fastcore_at.training.folder import Run, write_history
from tests.reporting.support import CLASS_NAMES
from tests.support.tiny import stripes


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A real LAW run, with both checkpoints scored on the test split. Tests work on copies."""
    folder = tmp_path_factory.mktemp("trained")
    data, test = stripes(), stripes(24, seed=1)
    arrays = {"x_train": data.images, "y_train": data.labels, "x_test": test.images, "y_test": test.labels}
    np.savez(folder / "set.npz", class_names=CLASS_NAMES, **arrays)
    run = fat.train(
        "law",
        folder / "set.npz",
        model="resnet8",
        eps="24/255",
        epochs=3,
        batch_size=16,
        lr=0.02,
        validations=3,
        precision="fp32",
        out=folder / "run",
        progress=False,
    )
    for checkpoint in ("best", "last"):
        assess(run.path, "clean,pgd-10", checkpoint=checkpoint)
    return run


@pytest.fixture
def forge(trained, tmp_path):
    """Copies the run to runs/NAME, with other settings, epoch rows, scores and facts of evaluation."""

    def forge(name, robust=None, *, rows=None, scored=None, collapse=None, identity=None, **settings):
        run = Run(tmp_path / "runs" / name)
        shutil.copytree(trained.path, run.path)
        config = run.config | settings
        digests = config.pop("identity") | (identity or {})
        write_config(run.config_path, config, digests)
        history = [
            row | {"collapsed": row["epoch"] >= (collapse or 99)} | (rows or {}) for row in run.history
        ]
        write_history(
            run, [{key: value for key, value in row.items() if value is not None} for row in history]
        )
        for path in (run.path / "evaluations").glob("*.json"):
            result = json.loads(path.read_text())
            if robust is not None:
                # Last is a point behind, so that the two cannot be mixed up.
                result["accuracy"] = {"clean": 80.0, "pgd-10": robust - path.name.startswith("last")}
            path.write_text(json.dumps(result | {"warnings": []} | (scored or {})))
        return run

    return forge


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"
