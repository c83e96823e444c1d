"""Turn any source into a .beton file and its sidecar."""

from pathlib import Path

from fastcore_at.errors import InputError
from fastcore_at.files import replacing
from fastcore_at.loaders.beton.sidecar import write_sidecar
from fastcore_at.loaders.beton.writer import write_beton
from fastcore_at.loaders.guards import naming
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.sources import BETON_SUFFIXES, Source, has_split, read_source, source_name


def pack(source: Source, out: Path, split: str = "train", *, image_size: int | None = None) -> ImageSet:
    """Write one split, losslessly, to a file that ffcv can read too. Returns what was written."""
    out = Path(out).expanduser()
    if not has_split(source, split):
        raise InputError(f"{source_name(source)}: it has no {split} split")
    with naming(out):
        if _is_same_file(source, out):
            raise InputError("this is the source itself. Pack into another file.")
        if out.suffix.lower() not in BETON_SUFFIXES:
            raise InputError("the name of a packed file must end in .beton")
        data = read_source(source, split, image_size=image_size)
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as partial:
            write_beton(partial, data)
        write_sidecar(out, data)
    return data


def _is_same_file(source: Source, out: Path) -> bool:
    if not isinstance(source, str | Path):
        return False
    path = Path(source).expanduser()
    return path.exists() and out.exists() and out.samefile(path)
