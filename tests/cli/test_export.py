import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import fastcore_at as fat
from fastcore_at.models.checkpoint import OWN_MODULE, Card, save_checkpoint
from fastcore_at.models.export import export
from tests.evaluation.support import Wrapped
from tests.support.trained import trained_on_stripes

WITH_TORCH_ALONE = """
import sys
sys.modules.update(dict.fromkeys(("fastcore_at", "torchvision", "safetensors", "tests")))
import torch
model = torch.export.load("model.pt2").module()
for x, expected in torch.load("cases.pt"):
    torch.testing.assert_close(model(x), expected)
    (gradient,) = torch.autograd.grad(model(x.requires_grad_())[:, 0].sum(), x)
    assert gradient.any()
"""


def save(network, name, path="best.safetensors"):
    card = Card(name, "", 4, [], [3, 8, 8], [0.4, 0.5, 0.6], [0.2, 0.3, 0.4], 0.03, "linf", "law", "")
    save_checkpoint(Path(path), network.state_dict(), card)


def test_an_export_needs_only_torch_and_takes_any_batch(run):
    save(trained_on_stripes(), "resnet8")
    code, output, _ = run("export . model.pt2")
    assert not code and "3x8x8" in output
    model = fat.load(".")
    batches = [torch.rand(count, 3, 8, 8) for count in (1, 2, 37)]
    batches.append(batches[-1].contiguous(memory_format=torch.channels_last))
    torch.save([(x, model(x).detach()) for x in batches], "cases.pt")
    subprocess.run([sys.executable, "-I", "-c", WITH_TORCH_ALONE], check=True)

    with zipfile.ZipFile("model.pt2") as archive:
        assert not any(str(Path(fat.__file__).parent).encode() in archive.read(n) for n in archive.namelist())


@pytest.mark.parametrize("where", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_export_moves_to_another_device(run, where):
    save(trained_on_stripes(), "resnet8")
    export(".", "model.pt2")
    x = torch.rand(5, 3, 8, 8)
    found = torch.export.load("model.pt2").module().to(where)(x.to(where))
    assert (found.shape, found.device.type) == ((5, 4), where)
    if where == "cuda":
        torch.testing.assert_close(found.cpu(), fat.load(".")(x), rtol=0.02, atol=0.05)


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, x: model(x.view(2, -1)),
        lambda model, x: model(x.flatten(1)) * (2 if x.shape[0] == 1 else 1),
    ],
    ids=["one batch size", "not a batch of one"],
)
def test_a_model_that_is_tied_to_its_batch_size_is_refused(run, forward):
    save(network := Wrapped(nn.Linear(192, 4), forward), OWN_MODULE)
    with pytest.raises(fat.InputError, match="every batch size"):
        export(".", "model.pt2", model=network)
    assert not list(Path().glob("*model.pt2*"))


@pytest.mark.parametrize(
    "line, message",
    [
        ("export . model.onnx", ".pt2 file"),
        ("export . missing/model.pt2", "folder that exists"),
        ("export . model.pt2 --checkpoint last", "no last checkpoint"),
        ("export set.npz model.pt2", "not a checkpoint of fastcore-at"),
    ],
)
def test_refusals(run, line, message):
    save(nn.Linear(1, 1), "resnet8")
    assert message in run(line)[0]
