"""Installs the top-level kernels/ and loaders/ folders as sub-packages of fastcore_at."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["fastcore_at", "fastcore_at.*"]),
    package_dir={"fastcore_at.kernels": "kernels", "fastcore_at.loaders": "loaders"},
    package_data={"fastcore_at": ["py.typed"]},
)
