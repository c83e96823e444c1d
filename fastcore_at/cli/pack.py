"""`fastcore-at pack`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo


def command(
    source: Annotated[str, Argument(metavar="SOURCE", help="cifar10, digits, a .beton or an .npz.")],
    out: Annotated[Path, Argument(metavar="OUT.beton")],
    split: Annotated[str, Option(help="train or test.")] = "train",
    image_size: Annotated[int | None, Option(help="Resize and crop to a square of this side.")] = None,
) -> None:
    """Write one split of a data set, losslessly, to a .beton file that ffcv can read too."""
    from fastcore_at.loaders import pack

    data = pack(source, out, split, image_size=image_size)
    echo(f"{out}: {len(data)} images of {'x'.join(map(str, data.shape))}, {data.num_classes} classes")
