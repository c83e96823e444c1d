"""Data sources: everything that turns a name, a file or a Dataset into images and labels."""

from fastcore_at.loaders.beton.reader import BetonFile
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.labels import check_labels, hold_out, stratified_order
from fastcore_at.loaders.lazyset import Data, LazySet
from fastcore_at.loaders.packing import pack
from fastcore_at.loaders.sources import Source, has_split, open_source, read_source

__all__ = [
    "BetonFile",
    "Data",
    "ImageSet",
    "LazySet",
    "Source",
    "check_labels",
    "has_split",
    "hold_out",
    "open_source",
    "pack",
    "read_source",
    "stratified_order",
]
