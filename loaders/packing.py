"""Turn any source into a .beton file and its sidecar."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

from fastcore_at.errors import InputError
from fastcore_at.files import replacing
from fastcore_at.loaders.beton.encoding import Encoder
from fastcore_at.loaders.beton.sidecar import sidecar_path, sidecar_text
from fastcore_at.loaders.beton.source import file_fingerprint, open_beton
from fastcore_at.loaders.beton.writer import write_beton
from fastcore_at.loaders.guards import naming
from fastcore_at.loaders.lazyset import Data
from fastcore_at.loaders.parallel import in_order
from fastcore_at.loaders.sources import (
    BETON_SUFFIXES,
    Source,
    check_size,
    has_split,
    open_source,
    source_name,
)


def pack(
    source: Source,
    out: Path | str,
    split: str = "train",
    *,
    image_size: int | None = None,
    jpeg: bool = False,
    quality: int | None = None,
    max_side: int | None = None,
    workers: int | None = None,
) -> Data:
    """Write one split to a file that ffcv can read too, and open that. By default nothing is lost.

    `max_side` shrinks the images whose longer side exceeds it. `quality` implies `jpeg`.
    """
    out = Path(out).expanduser()
    check_size("max_side", max_side)
    if quality is not None and quality not in range(1, 101):
        raise InputError(f"quality must be from 1 to 100, not {quality!r}")
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, not {workers}")
    if not has_split(source, split):
        raise InputError(f"{source_name(source)}: it has no {split} split")
    with naming(out):
        if _is_same_file(source, out):
            raise InputError("this is the source itself. Pack into another file.")
        if out.suffix.lower() not in BETON_SUFFIXES:
            raise InputError("the name of a packed file must end in .beton")
        if out.is_dir():
            raise InputError("it is a folder")
        out.parent.mkdir(parents=True, exist_ok=True)
        # Neither old file is replaced until both new ones are written.
        with replacing(sidecar_path(out)) as new_sidecar, replacing(out) as partial:
            # Before the source is checked, which can take an hour.
            partial.touch()
            data = open_source(source, split, image_size=image_size)
            # Only an RGB field can hold images of mixed sizes.
            stored_sizes = image_size is None and data.shape[0] == 3
            encoder = Encoder(data, stored_sizes, jpeg or quality is not None, quality, max_side)
            payloads = chain.from_iterable(in_order(encoder.encode, data.parts(), workers))
            write_beton(partial, encoder.field(), payloads, data.labels, encoder.largest())
            new_sidecar.write_text(sidecar_text(file_fingerprint(partial), data), encoding="utf-8")
        return replace(open_beton(out, None), skipped=data.skipped)


def _is_same_file(source: Source, out: Path) -> bool:
    if not isinstance(source, str | Path):
        return False
    path = Path(source).expanduser()
    return path.exists() and out.exists() and out.samefile(path)
