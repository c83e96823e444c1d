import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def build(kind, source, out):
    code = f"import sys; from setuptools import build_meta; build_meta.build_{kind}(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, out], cwd=source, check=True, capture_output=True)
    return next(out.iterdir())


def test_a_wheel_made_from_the_sdist_has_every_module_under_one_name(tmp_path):
    clutter = shutil.ignore_patterns(
        ".*", "*.egg-info", "__pycache__", "build", "runs", "data", "*.beton", "*.npz"
    )
    shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=clutter)
    shutil.unpack_archive(build("sdist", tmp_path / "checkout", tmp_path / "sdist"), tmp_path / "unpacked")
    wheel = build("wheel", next((tmp_path / "unpacked").iterdir()), tmp_path / "wheel")
    modules = {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".py")}
    sources = (
        path for folder in ("fastcore_at", "kernels", "loaders") for path in (ROOT / folder).rglob("*.py")
    )
    relative = (path.relative_to(ROOT).as_posix().removeprefix("fastcore_at/") for path in sources)
    assert modules == {f"fastcore_at/{name}" for name in relative}
    assert "fastcore_at/reporting/page.html.jinja" in zipfile.ZipFile(wheel).namelist()
    recipes = {path.relative_to(ROOT).as_posix() for path in (ROOT / "fastcore_at").rglob("*.toml")}
    assert recipes and recipes <= set(zipfile.ZipFile(wheel).namelist())
