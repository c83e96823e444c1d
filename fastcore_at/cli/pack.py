"""`fastcore-at pack`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from fastcore_at.cli.typos import check_options


def command(
    source: Annotated[str, Argument(metavar="SOURCE", help="A set's name, a folder, a .beton or an .npz.")],
    out: Annotated[Path, Argument(metavar="OUT.beton")],
    split: Annotated[str, Option(help="train or test.")] = "train",
    image_size: Annotated[int | None, Option(help="Resize and crop to a square of this side.")] = None,
    max_side: Annotated[int | None, Option(help="Shrink images whose longer side exceeds this.")] = None,
    jpeg: Annotated[
        bool, Option("--jpeg", help="Store JPEG, not raw pixels. JPEG files are copied.")
    ] = False,
    quality: Annotated[
        int | None, Option(help="Encode every image as JPEG at this quality, 1 to 100.")
    ] = None,
    workers: Annotated[int | None, Option(help="Threads. By default, one for each core.")] = None,
) -> None:
    """Write one split of a data set to a .beton file. ffcv can read it too. By default nothing is lost."""
    check_options(locals())

    from fastcore_at.loaders import LazySet, pack

    data = pack(
        source,
        out,
        split,
        image_size=image_size,
        jpeg=jpeg,
        quality=quality,
        max_side=max_side,
        workers=workers,
    )
    mixed = isinstance(data, LazySet) and data.store.shape is None
    size = "mixed sizes" if mixed else "x".join(map(str, data.shape))
    skipped = f", {len(data.skipped)} unreadable files skipped" if data.skipped else ""
    echo(f"{out}: {len(data)} images of {size}, {data.num_classes} classes{skipped}")
