"""What each known data set asks of every method. A method's own `presets` come on top."""

from collections.abc import Mapping
from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "generic": {},
    "cifar10": {"pad": 4, "flip": True},
    "cifar100": {"pad": 4, "flip": True},
    # A mirrored digit or sign is another digit or sign, or none.
    "svhn": {"pad": 0, "flip": False},
    "mnist": {"pad": 0, "flip": False, "cutout": 0, "eps": 0.3},
    "gtsrb": {"pad": 4, "flip": False, "image_size": 32},
    "tiny-imagenet": {"pad": 4, "flip": True},
    "imagenet": {
        "model": "torchvision:resnet50",
        "eps": 4 / 255,
        "image_size": 224,
        "resized_crop": 0.08,
        "pad": 0,
        "flip": True,
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
    },
    "digits": {"pad": 0, "cutout": 0, "eps": 0.1},
}


def image_size_for(given: Mapping[str, Any]) -> int | None:
    """The size to open the data at: the user's, else that of a preset that the user named."""
    return (PRESETS.get(given.get("preset", ""), {}) | dict(given)).get("image_size") or None
