"""RobustBench's `benchmark`, for CIFAR in Linf and L2."""

import json
from collections.abc import Callable
from enum import Enum
from pathlib import Path

import torch
from torch import Tensor, nn

from fastcore_at.compat.arguments import NORMS, count, pick
from fastcore_at.compat.autoattack import AutoAttack
from fastcore_at.errors import InputError
from fastcore_at.files import write_text
from fastcore_at.loaders import read_source

_FOLDERS = {"cifar10": "cifar-10-batches-py", "cifar100": "cifar-100-python"}


def benchmark(
    model: nn.Module,
    n_examples: int = 10000,
    dataset: str | Enum = "cifar10",
    threat_model: str | Enum = "Linf",
    to_disk: bool = False,
    model_name: str | None = None,
    data_dir: str | Path = "./data",
    corruptions_data_dir: str | None = None,
    device: torch.device | str | None = None,
    batch_size: int = 32,
    eps: float | None = None,
    log_path: str | Path | None = None,
    preprocessing: str | Callable[..., Tensor] | None = None,
    aa_state_path: Path | None = None,
) -> tuple[float, float]:
    """Clean and AutoAttack accuracy, as fractions. The model moves to `device`: by default, the CPU."""
    name, norm = (str(given.value if isinstance(given, Enum) else given) for given in (dataset, threat_model))
    folder = Path(data_dir).expanduser() / pick("dataset", name, _FOLDERS)
    pick("threat_model", norm, NORMS)
    if eps is None:
        raise InputError(f"The {norm} threat model needs eps.")
    if to_disk and model_name is None:
        raise InputError("to_disk needs a model_name.")
    if preprocessing is not None:
        raise InputError("preprocessing is not supported. Put it inside the model.")
    data = read_source(folder if folder.is_dir() else name, "test")
    data = data.take(slice(count("n_examples", n_examples, 1)))
    x, y = torch.from_numpy(data.images).permute(0, 3, 1, 2) / 255, torch.from_numpy(data.labels)

    suite = AutoAttack(model.to(device or "cpu"), norm, eps, device=device or "cpu", log_path=log_path)
    scores = suite.attack(x, y, suite.attacks_to_run, aa_state_path)
    clean, robust = scores.share("clean"), scores.share()
    print(f"Clean accuracy: {clean:.2%}\nAdversarial accuracy: {robust:.2%}")
    if to_disk:
        facts = {"dataset": name, "eps": eps, "clean_acc": clean, "autoattack_acc": robust}
        _update(Path("model_info", name, norm, f"{model_name}.json"), facts)
    return clean, robust


def _update(path: Path, facts: dict[str, object]) -> None:
    """Other entries, such as the paper's, stay."""
    path.parent.mkdir(parents=True, exist_ok=True)
    known = json.loads(path.read_text()) if path.exists() else {}
    write_text(path, json.dumps(known | facts, indent=2) + "\n")
