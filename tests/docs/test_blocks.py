"""Every page's shell, Python and TOML blocks run in order, shrunk to a made-up set and one short epoch."""

import importlib
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fastcore_at as fat
from fastcore_at.cli import main
from fastcore_at.cli.typos import check_training
from fastcore_at.training.recipes import read_recipe
from tests.docs.pages import PAGES, ROOT, blocks
from tests.support.tiny import sgd

SHORT = {"epochs": 1, "model": "resnet8", "batch_size": 64, "device": "cpu"}
_SHORT = ["--epochs", "1", "--batch-size", "64", "--device", "cpu"]
# The last of two options wins. Every attack breaks every image at once with such an eps.
SHRINK = {
    "train": _SHORT,
    "sweep": [*_SHORT, "--seeds", "0", "--attacks", "clean,pgd-1", "--samples", "4"],
    "eval": ["--eps", "0.9", "--samples", "4", "--device", "cpu"],
    "report": ["--samples", "2", "--device", "cpu"],
}
STAND_INS = {
    r"(/data/)?imagenet(?!\.)": "photos",
    "preactresnet18|wrn-34-10": "resnet8",
    '"cuda"': '"cpu"',
    r"torchrun (\S+ )+?-m fastcore_at": "fastcore-at",
}
# What the reader is taken to have made before, unless the page makes it.
EARLIER = {
    "runs/law-cifar10-0": "run",
    "runs/law": "run",
    "runs/sweep": "run",
    "runs/a": "run",
    "runs/b": "run",
}
OTHER_PROGRAMS = ("source", "cd", "apt-get", "tensorboard")


class Stop(BaseException):
    """The options were accepted."""


def write_cifar(folder, random):
    folder.mkdir(parents=True)
    colours = random.integers(40, 216, (10, 3, 1))
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        labels = np.arange(20 if name != "test_batch" else 100) % 10
        planes = colours[labels] + random.integers(-20, 20, (len(labels), 3, 1024))
        np.column_stack([labels, planes.reshape(len(labels), -1)]).astype(np.uint8).tofile(
            folder / f"{name}.bin"
        )


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("made"), np.random.default_rng(0)
    write_cifar(folder / "home/data/cifar-10-batches-bin", random)
    for split, count in (("train", 60), ("test", 4)):
        for name, level in (("cat", 60), ("dog", 160)):
            (place := folder / "home/photos" / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = level + random.integers(40, size=(24, 24, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(place / f"{number}.jpg")
    shutil.copytree(ROOT / "examples", folder / "home/examples")
    data = folder / "home/data/cifar-10-batches-bin"
    run = fat.train(
        "fgsm-rs", data, out=folder / "run", **SHORT | {"epochs": 15, "batch_size": 16, "lr": 0.05}
    )
    torch.save(fat.load(run, checkpoint="last").model.state_dict(), folder / "home/theirs.pt")
    return folder


@pytest.fixture
def names(made, tmp_path, monkeypatch):
    """What the Python blocks take for granted."""
    monkeypatch.chdir(shutil.copytree(made / "home", tmp_path / "home"))
    monkeypatch.setenv("FASTCORE_AT_DATA", str(tmp_path / "cache"))
    for name in ("train", "sweep"):
        whole = getattr(fat, name)
        monkeypatch.setattr(fat, name, lambda *given, _whole=whole, **more: _whole(*given, **SHORT | more))
    test = fat.loaders.read_source("cifar10", "test")
    x, y = torch.from_numpy(test.images).permute(0, 3, 1, 2) / 255, torch.from_numpy(test.labels)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 10))
    optimizer = sgd(model)
    yield {
        **{"fat": fat, "torch": torch, "model": model, "optimizer": optimizer, "x": x, "y": y},
        **{"loader": [(x, y)], "eps": 8 / 255, "gradient": torch.randn_like(x)},
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "DistributedDataParallel": lambda module: as_the_only_rank(module, monkeypatch),
        "__name__": "__main__",
    }
    assert not torch.distributed.is_initialized()


def as_the_only_rank(module, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    return nn.parallel.DistributedDataParallel(module)


def provide(code, made):
    """The earlier results that `code` reads."""
    for path, source in EARLIER.items():
        if re.search(rf"(?<!--out )(?<!out=\"){path}(?![\w-])", code) and not Path(path).exists():
            shutil.copytree(made / source, path)


def run_ours(words, monkeypatch):
    if words[0] in ("train", "sweep", "eval"):
        # As it is written, up to where the work would start.
        homes = {
            "train": "training.train",
            "sweep": "training.sweeps.sweep",
            "eval": "training.assessment.assess",
        }
        with monkeypatch.context() as patch, pytest.raises(Stop):
            patch.setattr(f"fastcore_at.{homes[words[0]]}", stop)
            main(words)
    model = ["--model", "resnet8"] if words[0] in ("train", "sweep") and "--model" not in words else []
    with pytest.raises(SystemExit) as end:
        main([*words, *model, *SHRINK.get(words[0], [])])
    assert end.value.code in (0, None), (words, end.value.code)


def stop(*_, **__):
    raise Stop


def run_line(line, monkeypatch):
    match shlex.split(line, comments=True):
        case ["fastcore-at", *words]:
            run_ours(words, monkeypatch)
        case ["make", *words]:
            subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
        case ["pip", "install", package]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.findall(r"(?<=[\[,])\w+", package)) <= extras.keys()
        case ["python", "-m", "benchmarks", name, *words]:
            # They take minutes, and have tests of their own.
            module = importlib.import_module(f"benchmarks.{name}")
            with monkeypatch.context() as patch, pytest.raises(Stop):
                patch.setattr(module, "Report", stop)
                module.main(words)
        case [program, *_]:
            assert program in OTHER_PROGRAMS


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_the_pages_blocks_run(page, names, made, monkeypatch):
    for language, code in blocks(page):
        code = re.sub(r"\\\n\s*", "", code)
        for pattern, stand_in in STAND_INS.items():
            code = re.sub(pattern, stand_in, code)
        if language == "sh":
            for line in code.splitlines():
                provide(line, made)
                run_line(line, monkeypatch)
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
            importlib.invalidate_caches()
        elif language == "python":
            provide(code, made)
            exec(compile(code, page, "exec"), names)
        elif language == "toml":
            (path := Path("block.toml")).write_text(code)
            read_recipe(path) if "[[rows]]" in code else check_training({"config": path})
        else:
            assert language == "text", code
