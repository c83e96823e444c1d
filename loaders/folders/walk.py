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
    return sorted(Path(entry.path) for entry in _entries(folder) if _is_folder(entry))


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of `names` that the folder has, in any letter case."""
    present = {folded(path.name): path for path in subfolders(folder)}
    return next((present[folded(name)] for name in names if folded(name) in present), None)


def images_in(folder: Path) -> Iterator[str]:
    """Not those of its subfolders."""
    return (entry.path for entry in _entries(folder) if not _is_folder(entry) and _is_image(entry))


def images_under(folder: Path) -> Iterator[str]:
    """At any depth, and through links, except those that lead back up or to a folder that has been read."""
    seen: set[Path] = set()
    # With each folder, where the links on the way to it really are.
    waiting: list[tuple[Path, tuple[Path, ...]]] = [(folder, ())]
    while waiting:
        place, links = waiting.pop()
        real = place.resolve()
        if place.is_symlink():
            links = (*links, place.parent.resolve())
        if real not in seen and not any(link.is_relative_to(real) for link in links):
            seen.add(real)
            yield from images_in(place)
            waiting += ((inner, links) for inner in reversed(subfolders(place)))


def has_images(folder: Path) -> bool:
    return any(images_under(folder))


def sorting_key(path: str) -> tuple[str, str]:
    """Saving a file in another format does not move it."""
    return folded(os.path.splitext(path)[0]), path  # noqa: PTH122  A Path for each of a million files is slow.


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        yield from (entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _CLUTTER)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # The entry's own test raises for a link that leads to itself.
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()


def _is_image(entry: os.DirEntry[str]) -> bool:
    """A broken link counts, so that it is named. A pipe would block its reader."""
    _, dot, suffix = entry.name.rpartition(".")
    if dot:
        return suffix.strip().lower() in _SUFFIXES and (entry.is_symlink() or entry.is_file())
    path = Path(entry)
    return is_image_file(entry.path) if path.is_file() else not path.exists()
