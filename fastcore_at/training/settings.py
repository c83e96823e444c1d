"""A run's settings, and the layers that they come from."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastcore_at.engine.options import EngineOptions
from fastcore_at.errors import InputError
from fastcore_at.methods import METHODS, Method, create_method, method_name
from fastcore_at.methods.base import GATE_OPTIONS
from fastcore_at.models.checkpoint import is_own_model
from fastcore_at.options import (
    Count,
    Name,
    NonNegative,
    Positive,
    Rule,
    Share,
    Whole,
    check_owners,
    convert_all,
    option_types,
    unknown,
)
from fastcore_at.training.presets import PRESETS

# For when the user replaces a method's own optimiser, whose rates then mean nothing.
_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": None, "weight_decay": 5e-4},
    "adamw": {"lr": 1e-3, "weight_decay": 0.01},
    "muon": {"lr": 0.2, "weight_decay": 0.0},
}

# Values that suit one choice of the key only.
_TIED = {
    "norm": ("eps",),
    "regularizer": ("regularizer_weight",),
    "optimizer": ("lr", "weight_decay", "filter_rate", "nesterov"),
}
# Values that mean nothing once the key is turned off.
_PARTS = {"phase_ends": ("phase_sizes", "phase_batches"), "averaging": ("ema_decay", *GATE_OPTIONS)}

SOURCE_KEYS = ("data", "val_data", "test_data", "extra_data")
INCIDENTAL = (*SOURCE_KEYS, "device", "loader", "save_every", "fuse", "capture", "tensorboard")
"""Keys that may change when a run resumes. The data is compared by its content."""


@dataclass(frozen=True, kw_only=True)
class Settings(EngineOptions):
    """None means that the value is worked out from the others, the data or the device.

    A new setting's default must do what was done without it: stored runs are taken to have had that.
    """

    method: str = "law"
    model: Name = "resnet18"
    data: str = ""
    val_data: str = ""
    test_data: str = ""
    extra_data: str = ""
    extra_share: Share = 0.0
    loader: Literal["auto", "resident", "torch", "ffcv", "dali"] = "auto"
    preset: Name = "auto"
    seed: Whole = 0
    device: str = "auto"

    epochs: Annotated[int, Rule(lambda value: 1 <= value <= 10**6, "from 1 to 1,000,000")] = 110
    batch_size: Count = 128
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    schedule: Literal["multistep", "cyclic", "onecycle", "cosine", "piecewise"] = "multistep"
    lr: Positive | None = None
    milestones: tuple[Share, ...] = (100 / 110, 105 / 110)
    peak_at: Share | None = None
    knots: tuple[NonNegative, ...] = ()
    levels: tuple[NonNegative, ...] = ()
    lr_decay: NonNegative = 0.0
    momentum: Share = 0.9
    cycle_momentum: bool = True
    nesterov: bool = False
    weight_decay: NonNegative = 5e-4
    decay_norms: bool = True
    filter_rate: Positive = 0.2
    whiten: bool = False
    dirac: bool = False

    phase_ends: tuple[Share, ...] = ()
    phase_sizes: tuple[Positive, ...] = ()
    phase_batches: tuple[Positive, ...] = ()

    image_size: Whole = 0
    resized_crop: Share = 0.0
    pad: NonNegative = 1 / 8
    fill: Share = 0.0
    flip: bool = False
    auto_augment: bool = False
    cutout: NonNegative = 0
    mean: tuple[float, ...] = ()
    std: tuple[Positive, ...] = ()

    select_on: Literal["validation", "test"] = "validation"
    hold_out: Count | None = None
    val_samples: Count | None = None
    validations: Count | None = None
    watch_samples: Whole | None = None
    save_every: NonNegative = 120.0
    tensorboard: bool = False


def check_keys(method: type[Method], given: Mapping[str, Any]) -> dict[str, Any]:
    """Convert what the user gave, and refuse what can be refused without reading the data."""
    of_method = method.option_types()
    if clashes := sorted(of_method.keys() & option_types(Settings).keys()):
        raise InputError(f"The method's option {clashes[0]} has the name of a training setting. Rename it.")
    kinds = option_types(Settings) | of_method
    if strays := given.keys() - kinds.keys():
        if plain := sorted(
            key for key in strays - set(method.fixed) if isinstance(getattr(method, key, None), int | float)
        ):
            raise InputError(
                f"{plain[0]} is an option only once it is annotated, as in `{plain[0]}: float = ...`."
            )
        options = {name: other.option_types() for name, other in METHODS.items()}
        check_owners(strays, method_name(method), method.fixed, options)
    converted = convert_all(given, kinds)
    create_method(method, **{key: converted[key] for key in of_method if key in converted})
    if converted.get("preset", "auto") not in ("auto", *PRESETS):
        raise unknown("preset", converted["preset"], PRESETS)
    return converted


def overlay(
    lower: Mapping[str, Any], upper: Mapping[str, Any], method: type[Method] | None = None
) -> dict[str, Any]:
    """`upper` wins, and what went with a choice that it replaces is dropped: an Linf eps is no L2 one.

    With `method`, a choice that `lower` leaves open is that method's.
    """

    def word(value: object) -> str:
        return str(value).strip("[]() ").lower()

    usual = {key: getattr(method, key, None) for key in _TIED} | {"optimizer": Settings.optimizer}
    earlier = {**usual, **method.recipe, **lower} if method else lower
    replaced = (key for key in _TIED if key in earlier and key in upper)
    stale = [_TIED[key] for key in replaced if word(upper[key]) != word(earlier[key])]
    stale += [_PARTS[key] for key in _PARTS if key in upper and word(upper[key]) in ("", "none")]
    return {key: lower[key] for key in lower if not any(key in keys for keys in stale)} | dict(upper)


def resolve(
    method: type[Method], given: Mapping[str, Any], preset: str, shape: tuple[int, int, int]
) -> tuple[Settings, Method]:
    """Later layers win: defaults, the method's recipe, the preset, the method's own preset, the user."""
    # A preset's eps is an Linf one, and a method may be in L2 from the start.
    of_data = {key: value for key, value in PRESETS[preset].items() if key != "eps" or method.norm == "linf"}
    defaults = {**method.recipe, **of_data, **method.presets.get(preset, {}), **method.implied(given)}
    # A method may inherit presets for options that it fixes.
    defaults = {key: value for key, value in defaults.items() if key not in method.fixed}
    usual = defaults.get("optimizer", Settings.optimizer)
    rates = _OPTIMIZERS[given["optimizer"]] if given.get("optimizer", usual) != usual else {}
    if is_own_model(given.get("model", "")):
        # It takes [0, 1] images as it is, and may well normalise them itself.
        defaults |= {"mean": (), "std": ()}
    values = check_keys(method, rates | overlay(defaults, given, method) | {"preset": preset})
    options = {key: values.pop(key) for key in method.option_types() if key in values}
    settings = Settings(**values)

    channels, side = shape[0], min(shape[1:])
    if len(settings.mean) != len(settings.std) or len(settings.mean) not in (0, 1, channels):
        raise InputError(
            f"mean and std go together, with one value each or one for each of {channels} channels."
        )
    if settings.nesterov and not (settings.momentum and settings.optimizer == "sgd"):
        raise InputError("nesterov needs SGD, with a momentum above 0.")
    if settings.filter_rate != Settings.filter_rate and settings.optimizer != "muon":
        raise InputError("filter_rate does nothing without optimizer=muon.")
    rising = list(settings.knots) == sorted(set(settings.knots))
    if settings.schedule == "piecewise" and not (rising and len(settings.knots) == len(settings.levels) > 1):
        raise InputError(
            "piecewise needs rising knots (shares of the run) and as many levels (shares of lr)."
        )
    ends = list(settings.phase_ends)
    if ends != sorted(set(ends)) or not len(ends) == len(settings.phase_sizes) == len(settings.phase_batches):
        raise InputError(
            "Phases need rising phase_ends (shares of the run), and as many phase_sizes (shares of the "
            "image's side) and phase_batches (multiples of batch_size)."
        )
    if max(settings.phase_sizes, default=1) > 1:
        raise InputError(
            f"phase_sizes are shares of the image's side, such as {side // 2}/{side}, not pixels."
        )
    if bool(settings.extra_data) != bool(settings.extra_share):
        raise InputError("extra_data and extra_share, its share of each batch, go together.")
    if settings.auto_augment and channels not in (1, 3):
        raise InputError(f"auto_augment needs grey or RGB images, not {channels} channels.")
    if settings.batch_size < 2:
        raise InputError("batch_size must be at least 2, for batch statistics.")
    cyclic = settings.schedule == "cyclic"
    resolved = dataclasses.replace(
        settings,
        lr=settings.lr or (0.2 if cyclic else 0.1),
        peak_at=(0.5 if cyclic else 0.3) if settings.peak_at is None else settings.peak_at,
        pad=_pixels("pad", settings.pad, side),
        cutout=_pixels("cutout", settings.cutout, side),
    )
    return resolved, create_method(method, **options)


def _pixels(key: str, length: float, side: int) -> int:
    """Below 1, a length is a share of the image's side."""
    pixels = int(length * side + 1e-9) if length < 1 else length
    if pixels != int(pixels) or pixels >= side:
        raise InputError(f"{key} must be a share of the image, or whole pixels below its side of {side}.")
    return int(pixels)
