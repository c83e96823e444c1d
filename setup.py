"""Installs the top-level kernels/ and loaders/ folders as sub-packages of fastcore_at."""

from setuptools import find_packages, setup

OUTSIDE = ("kernels", "loaders")

# From the real folders: an sdist does not keep the links to them.
outside = [f"fastcore_at.{name}" for name in find_packages(include=[f"{folder}*" for folder in OUTSIDE])]

setup(
    packages=sorted({*find_packages(include=["fastcore_at*"]), *outside}),
    package_dir={f"fastcore_at.{folder}": folder for folder in OUTSIDE},
    package_data={"fastcore_at": ["py.typed", "cli/*.json", "reporting/*.jinja", "training/recipes/*.toml"]},
)
