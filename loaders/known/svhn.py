"""SVHN's cropped digits, in their MATLAB files."""

from functools import partial
from pathlib import Path

from fastcore_at.errors import InputError
from fastcore_at.loaders.guards import damaged_unless, naming
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.readers import Reader, format_library, named_splits
from fastcore_at.loaders.stacking import stack_array


def find_svhn(folder: Path) -> Reader | None:
    files = {split: folder / f"{split}_32x32.mat" for split in ("train", "test")}
    return named_splits({split: partial(read_svhn, path) for split, path in files.items() if path.is_file()})


def read_svhn(path: Path, image_size: int | None) -> ImageSet:
    loadmat = format_library("scipy.io").loadmat
    with naming(path), path.open("rb") as stream, damaged_unless("an SVHN file with X and y"):
        content = loadmat(stream, variable_names=("X", "y"))
        images, labels = content["X"].transpose(3, 0, 1, 2), content["y"].ravel()
        if images.shape[1:] != (32, 32, 3):
            raise InputError(f"X has shape {content['X'].shape}, not SVHN's 32 x 32 x 3 x N")
        # The digit 0 is stored as 10.
        labels[labels == 10] = 0
        return ImageSet(stack_array(images, image_size), labels, tuple("0123456789"), "svhn")
