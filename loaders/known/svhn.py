"""SVHN's cropped digits, in their MATLAB files."""

from functools import partial
from pathlib import Path

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import as_labels
from fastcore_at.loaders.guards import check_fits_in_memory, damaged_unless, naming, read_file
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.known.matlab import read_variables
from fastcore_at.loaders.readers import Reader, named_splits
from fastcore_at.loaders.stacking import stack_array


def find_svhn(folder: Path) -> Reader | None:
    files = {split: folder / f"{split}_32x32.mat" for split in ("train", "test")}
    return named_splits({split: partial(read_svhn, path) for split, path in files.items() if path.is_file()})


def read_svhn(path: Path, image_size: int | None) -> ImageSet:
    with naming(path), damaged_unless("an SVHN file with X and y"):
        variables = read_variables(read_file(path), check_fits_in_memory)
        images, labels = variables["X"].array(), as_labels(variables["y"].array().ravel())
        if images.shape[:-1] != (32, 32, 3):
            raise InputError(f"X has shape {images.shape}, not SVHN's 32 x 32 x 3 x N")
        # The digit 0 is stored as 10.
        labels[labels == 10] = 0
        pixels = stack_array(images.transpose(3, 0, 1, 2), image_size)
        return ImageSet(pixels, labels, tuple("0123456789"), "svhn")
