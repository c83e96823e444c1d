"""`fastcore-at train`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fastcore_at.cli.typos import check_training
from fastcore_at.errors import InputError

Text = str | None


def command(
    method: Annotated[
        Text, Option(help="One of `fastcore-at methods`, or MODULE:CLASS.  [default: law]")
    ] = None,
    data: Annotated[
        Text, Option(metavar="SOURCE", help="A known set's name, a folder, a .beton or an .npz.")
    ] = None,
    ffcv: Annotated[Text, Option(metavar="FILE", help="The same as --data, for a .beton.")] = None,
    val_data: Annotated[
        Text,
        Option(
            metavar="SOURCE", help="The images that choose the best checkpoint.  [default: some of --data]"
        ),
    ] = None,
    test_data: Annotated[Text, Option(metavar="SOURCE", help="What `eval` scores the run on.")] = None,
    extra_data: Annotated[
        Text, Option(metavar="SOURCE", help="Further training images, such as generated ones.")
    ] = None,
    extra_share: Annotated[Text, Option(help="The share of each batch that is --extra-data.")] = None,
    loader: Annotated[Text, Option(help="auto, resident, torch, ffcv or dali.")] = None,
    preset: Annotated[
        Text, Option(help="A known set's defaults, for data that does not name itself.")
    ] = None,
    model: Annotated[
        Text,
        Option(
            help="resnet18, resnet8, resnet18-silu, resnet8-silu, resnet50, preactresnet18, wrn-D-K, "
            "torchvision:NAME, timm:NAME or MODULE:FACTORY.  [default: resnet18]"
        ),
    ] = None,
    image_size: Annotated[int | None, Option(help="Resize and crop the images to this square.")] = None,
    eps: Annotated[
        Text, Option(help="In the units of [0, 1] pixels, such as 8/255.  [default: 8/255, or the preset's]")
    ] = None,
    norm: Annotated[Text, Option(help="linf or l2.")] = None,
    epochs: Annotated[int | None, Option(help="[default: the method's]")] = None,
    batch_size: Annotated[int | None, Option(help="Under torchrun, that of all ranks together.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    schedule: Annotated[Text, Option(help="multistep, cyclic, onecycle, cosine or piecewise.")] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    device: Annotated[Text, Option(help="auto, cpu, cuda or cuda:N.")] = None,
    precision: Annotated[Text, Option(help="auto, fp32, bf16 or fp16.")] = None,
    recipe: Annotated[
        Text, Option(metavar="NAME", help="See `fastcore-at recipes`, or a FILE.toml. Options win over it.")
    ] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings. Options win over it.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, or option of the method.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: runs/METHOD-DATA-SEED]")] = None,
) -> None:
    """Train a robust model. The same command again resumes the run."""
    given = keywords(locals())
    check_training(given)

    from fastcore_at.training import train

    train(**given)


def keywords(options: dict[str, Any]) -> dict[str, Any]:
    """A command's options, as the library takes them."""
    given = {key: value for key, value in options.items() if value is not None}
    if "ffcv" in given:
        if "data" in given:
            raise InputError("--ffcv is --data for a .beton. Give one of them.")
        given["data"] = given.pop("ffcv")
    assignments = given.pop("assignments", [])
    return given | assigned("--set", assignments, given)


def assigned(option: str, assignments: list[str], taken: dict[str, Any]) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        key = key.replace("-", "_")
        if not equals:
            raise InputError(f"{option} takes KEY=VALUE, not {assignment!r}.")
        if key in taken or key in values:
            raise InputError(f"{key} is given twice.")
        values[key] = value
    return values
