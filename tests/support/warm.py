"""Importing this pays, once, for all that a first run imports and sets up."""

import gc
import tempfile
from pathlib import Path

import fastcore_at as fat
import fastcore_at.cli
import fastcore_at.training.sweeps
import tests.support.accidents  # noqa: F401
from fastcore_at.loaders import pack
from tests.support.tiny import stripes

with tempfile.TemporaryDirectory() as folder:
    pack(stripes(24), data := Path(folder, "set.beton"), workers=1)
    model = "tests.support.tiny:with_dropout"
    fat.train("law", data, model=model, epochs=1, out=Path(folder, "run"), progress=False)
# A child's collector would copy every page.
gc.freeze()
