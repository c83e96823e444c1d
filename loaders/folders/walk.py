"""Which entries of a folder are images, in an order that does not depend on how they are spelled."""

import os
from collections.abc import Iterator
from pathlib import Path

from fastcore_at.loaders.decoding import is_image_file
from fastcore_at.loaders.labels import folded

# The last few cannot be read. They are listed so that they are named as skipped, not passed over.
_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif png ppm pgm pbm pnm bmp gif webp tif tiff jp2 avif heic heif jxl".split()  # noqa: SIM905
)
_CLUTTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found")


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry.path) for entry in _entries(folder) if entry.is_dir())


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of `names` that the folder has, in any letter case."""
    present = {folded(path.name): path for path in subfolders(folder)}
    return next((present[folded(name)] for name in names if folded(name) in present), None)


def images_in(folder: Path) -> Iterator[str]:
    """Not those of its subfolders."""
    return (entry.path for entry in _entries(folder) if not entry.is_dir() and _is_image(entry))


def images_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """At any depth, and through links, except those that lead back up."""
    real = folder.resolve()
    if not any(place.is_relative_to(real) for place in above):
        yield from images_in(folder)
        for inner in subfolders(folder):
            yield from images_under(inner, (*above, real))


def has_images(folder: Path) -> bool:
    return any(images_under(folder))


def sorting_key(path: str) -> tuple[str, str]:
    """Saving a file in another format does not move it."""
    return folded(os.path.splitext(path)[0]), path  # noqa: PTH122  A Path for each of a million files is slow.


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        yield from (entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _CLUTTER)


def _is_image(entry: os.DirEntry[str]) -> bool:
    _, dot, suffix = entry.name.rpartition(".")
    if not dot:
        return entry.is_file() and is_image_file(entry.path)
    # A broken link counts, so that it is named. A pipe would block its reader.
    return suffix.strip().lower() in _SUFFIXES and (entry.is_file() or entry.is_symlink())
