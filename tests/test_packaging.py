"""What users install: from a wheel, an sdist or a git URL, and away from the checkout."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from fastcore_at.loaders import pack
from tests.support.tiny import stripes

ROOT = Path(__file__).parents[1]
# The environment's own install of the checkout could otherwise supply what the package lacks.
LAUNCHER = """
import atexit, runpy, sys
def check():
    ours = [module for name, module in sys.modules.items() if name.startswith("fastcore_at")]
    print("outside:", [module for module in ours if not module.__file__.startswith(target)])
target = sys.argv.pop(1)
atexit.register(check)
runpy.run_path(f"{target}/bin/fastcore-at", run_name="__main__")
"""


def call(*command, cwd, **options):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(kind, source, out):
    code = f"import sys; from setuptools import build_meta; build_meta.build_{kind}(sys.argv[1])"
    call(sys.executable, "-c", code, out, cwd=source)
    return next(out.iterdir())


def origin(kind, folder):
    clutter = (".*", "*.egg-info", "__pycache__", "build", "runs", "results", "*.beton", "*.npz")
    ignore = shutil.ignore_patterns(*clutter, "data", "tests")
    checkout = shutil.copytree(ROOT, folder / "checkout", symlinks=True, ignore=ignore)
    if kind != "git":
        return build(kind, checkout, folder / kind)
    # Under a hook, git's variables would point these commands at the real repository.
    for line in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm all"):
        call("git", *line.split(), cwd=checkout, env={"PATH": os.environ["PATH"]})
    return f"git+{checkout.as_uri()}"


def shipped(folder):
    return (path for path in folder.rglob("*") if path.suffix in (".py", ".toml", ".jinja", ".json"))


def install(kind, folder):
    """Returns the folder that it went into, and the bytes of each file there."""
    target = folder / "site"
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    options = shlex.split("--quiet --no-deps --no-index --no-build-isolation --no-compile --no-cache-dir")
    pip = sys.executable, "-m", "pip", "install", *options, "--target", target
    call(*pip, origin(kind, folder), cwd=folder, env=environment)
    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {"bin", "fastcore_at"}
    package = target / "fastcore_at"
    return target, {path.relative_to(package): path.read_bytes() for path in shipped(package)}


def test_every_install_is_the_same_one_package_and_runs_the_headline_command(tmp_path):
    sources = {
        path.relative_to(ROOT / name if name == "fastcore_at" else ROOT): path.read_bytes()
        for name in ("fastcore_at", "kernels", "loaders")
        for path in shipped(ROOT / name)
    }
    scripts = set()
    for kind in ("wheel", "sdist", "git"):
        target, modules = install(kind, tmp_path / kind)
        assert modules.keys() == sources.keys() and modules == sources, kind
        scripts.add((target / "bin/fastcore-at").read_bytes())
    # They are alike to the byte, so one run speaks for all.
    assert len(scripts) == 1

    data = stripes(32)
    np.savez(tmp_path / "set.npz", x_train=data.images, y_train=data.labels)
    pack(tmp_path / "set.npz", tmp_path / "set.beton")
    line = "train --method law --ffcv set.beton --model resnet8 --epochs 1 --device cpu --precision fp32"
    environment = {**os.environ, "PYTHONPATH": str(target)}
    output = call(sys.executable, "-c", LAUNCHER, target, *line.split(), cwd=tmp_path, env=environment)
    assert "outside: []" in output
    assert (tmp_path / "runs/law-set-0/last.safetensors").exists()
