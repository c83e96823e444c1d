"""Other projects' checkpoints."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import fastcore_at as fat
from fastcore_at.models import Normalized, build_model
from fastcore_at.models.normalization import NORMALIZATIONS
from fastcore_at.training.splits import as_tensors
from tests.support.tiny import stripes
from tests.support.trained import trained_on_stripes


@pytest.fixture
def file(tmp_path):
    return tmp_path / "theirs.pt"


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def old_format(state, path):
    kept = {key: tensor for key, tensor in state.items() if "num_batches" not in key}
    torch.save(kept, path, _use_new_zipfile_serialization=False)


EXTRAS = {
    "epoch": 3,
    "best": torch.tensor(0.5),
    "accuracy": np.float64(0.5),
    "curve": np.arange(3),
    "args": argparse.Namespace(out=Path("out")),
    "optimizer": {"state": {0: {"momentum_buffer": torch.ones(2)}}, "param_groups": []},
}
STYLES = {
    "bare": torch.save,
    "parallel": lambda state, path: torch.save({"state_dict": prefixed("module.", state), **EXTRAS}, path),
    "las": lambda state, path: torch.save({"net": prefixed("module.model.", state), "epoch": 1}, path),
    "compiled": lambda state, path: torch.save({"model": prefixed("_orig_mod.", state)}, path),
    "safetensors": lambda state, path: safetensors.torch.save_file(prefixed("model.", state), path),
    "old": old_format,
}


@pytest.mark.parametrize("style", STYLES)
def test_every_style_of_file_gives_the_same_function(style, file):
    theirs, x = trained_on_stripes(), torch.rand(3, 3, 8, 8)
    STYLES[style](theirs.state_dict(), file)
    generator = torch.get_rng_state()
    model = fat.load(file, model="resnet8", normalization="none")
    assert torch.equal(model(x), theirs(x)) and not model.training
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_wide_resnet_loses_its_unused_group_and_sets_its_own_sizes(file):
    theirs, x = build_model("wrn-16-2", 100, 1).eval(), torch.rand(2, 1, 8, 8)
    unused = prefixed("sub_block1.", theirs.block1.state_dict())
    torch.save(prefixed("module.", theirs.state_dict() | unused), file)
    assert torch.equal(fat.load(file, model="wrn-16-2")(x), theirs(x))
    with pytest.raises(fat.InputError, match=r"does not fit wrn-16-1.*those of wrn-16-2:"):
        fat.load(file, model="wrn-16-1")


def test_your_own_module_is_filled_whatever_wraps_it(file):
    theirs, x = trained_on_stripes(), torch.rand(3, 3, 8, 8)
    torch.save(prefixed("module.", theirs.state_dict()), file)
    yours = Normalized(build_model("resnet8", 4), [0.5], [0.25])
    assert fat.load(file, model=yours) is yours
    assert torch.equal(yours(x), theirs((x - 0.5) / 0.25))


def preact_by_hand(state, x, shortcut_reads_input):
    def activated(x, name):
        parts = (state[f"{name}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(x, *parts).relu()

    x = F.conv2d(x, state["conv1.weight"], padding=1)
    for block in (f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)):
        projection = state.get(f"{block}.shortcut.0.weight")
        h = activated(x, f"{block}.bn1")
        if projection is not None:
            x = F.conv2d(x if shortcut_reads_input else h, projection, stride=2)
        h = F.conv2d(h, state[f"{block}.conv1.weight"], stride=1 if projection is None else 2, padding=1)
        x = x + F.conv2d(activated(h, f"{block}.bn2"), state[f"{block}.conv2.weight"], padding=1)
    if "bn.weight" in state:
        x = activated(x, "bn")
    return F.linear(F.avg_pool2d(x, 4).flatten(1), state["linear.weight"], state["linear.bias"])


@pytest.mark.parametrize("variant, side", [("", 32), ("-las", 32), ("-robustbench", 32), ("-las-tiny", 64)])
def test_pre_activation_variants_compute_what_their_authors_do(variant, side):
    model, x = build_model(f"preactresnet18{variant}", 10).eval(), torch.rand(1, 3, side, side)
    torch.testing.assert_close(model(x), preact_by_hand(model.state_dict(), x, variant == "-robustbench"))


def test_normalization_by_name_or_numbers_goes_inside_the_model(file, caplog):
    theirs, x = trained_on_stripes(), torch.rand(3, 3, 8, 8)
    torch.save(theirs.state_dict(), file)
    mean, std = torch.tensor([[0.4914, 0.4822, 0.4465], [0.2471, 0.2435, 0.2616]])[..., None, None]
    for given in (
        {"normalization": "CIFAR10"},
        {"mean": "0.4914,0.4822,0.4465", "std": std.view(3).tolist()},
    ):
        torch.testing.assert_close(fat.load(file, model="resnet8", **given)(x), theirs((x - mean) / std))
    assert not caplog.text
    fat.load(file, model="resnet8")
    assert "does not say how its inputs were normalised" in caplog.text


@pytest.mark.parametrize("truth, wrong", [("none", "cifar10"), ("svhn", None), ("cifar10", "none")])
def test_a_wrong_normalization_is_refused_and_a_working_one_named(truth, wrong, file, caplog):
    torch.save(trained_on_stripes(normalization=truth).state_dict(), file)
    data = as_tensors(stripes(seed=1))
    fat.load(file, model="resnet8", normalization=truth, check_on=data)
    assert not caplog.text
    with pytest.raises(fat.InputError, match=f"but 9. with --normalization {truth}"):
        fat.load(file, model="resnet8", normalization=wrong, check_on=data)


def test_an_architecture_with_the_same_keys_is_told_apart(file):
    theirs, x = build_model("preactresnet18-robustbench", 4).eval(), torch.rand(48, 3, 4, 4)
    with torch.no_grad():
        theirs.linear.bias -= theirs(x).mean(0)
        y = theirs(x).argmax(1)
    torch.save(theirs.state_dict(), file)
    with pytest.raises(
        fat.InputError, match="48 with --model preactresnet18-robustbench --normalization none"
    ):
        fat.load(file, model="preactresnet18-las", check_on=(x, y))


def test_set_ups_that_are_on_no_list_are_noticed(file, caplog, monkeypatch):
    torch.save(trained_on_stripes().state_dict(), file)
    x, y = as_tensors(stripes(seed=1))
    for name in NORMALIZATIONS.keys() - {"none"}:
        monkeypatch.delitem(NORMALIZATIONS, name)
    with pytest.raises(fat.InputError, match="little better than guessing"):
        fat.load(file, model="resnet8", check_on=(x, (y + 1) % 4))
    with pytest.raises(fat.InputError, match=r"cannot take images of shape \(1, 8, 8\)"):
        fat.load(file, model="resnet8", check_on=(x[:, :1], y))
    fat.load(file, model="resnet8", check_on=(x / 2, trained_on_stripes()(x / 2).argmax(1)))
    assert "input of bn1 is unlike what it saw in training" in caplog.text


def test_one_of_several_state_dicts_must_be_chosen(file):
    live, average = (build_model("resnet8", 4) for _ in range(2))
    torch.save({"state_dict": live.state_dict(), "ema": average.state_dict()}, file)
    for entry in (None, "swa"):
        with pytest.raises(fat.InputError, match="under 'state_dict' and 'ema'"):
            fat.load(file, model="resnet8", entry=entry)
    assert torch.equal(fat.load(file, model="resnet8", entry="ema").conv1.weight, average.conv1.weight)


def cut(state, path):
    torch.save(state, path)
    path.write_bytes(path.read_bytes()[:-500])


@pytest.mark.parametrize(
    "write, options, cause",
    [
        (torch.save, {"model": None}, "does not say which model.*those of resnet8"),
        (torch.save, {"model": "wrn-10-1"}, "does not fit wrn-10-1.*those of resnet8"),
        (torch.save, {"normalization": "cifar"}, "Did you mean cifar10"),
        (torch.save, {"mean": 0.5}, "go together"),
        (torch.save, {"mean": 0.5, "std": 0}, "above 0"),
        (torch.save, {"mean": 125, "std": 63}, "by 255"),
        (torch.save, {"mean": 0.5, "std": 0.5, "normalization": "svhn"}, "not both"),
        (torch.save, {"entry": "net"}, "no state dict under 'net'"),
        (lambda state, path: torch.save(state | prefixed("model.", state), path), {}, "is not in the model"),
        (lambda state, path: torch.save(dict(list(state.items())[1:]), path), {}, "conv1.weight is missing"),
        (lambda state, path: torch.save(nn.Linear(2, 2), path), {}, r"holds code \(torch.nn"),
        (lambda state, path: torch.save(torch.ones(3), path), {}, "no state dict"),
        (
            lambda state, path: path.write_text("<!DOCTYPE html>"),
            {},
            "is not a safetensors file or a PyTorch",
        ),
        (lambda state, path: path.touch(), {}, "cut short"),
        (cut, {}, "cut short"),
    ],
)
def test_bad_files_and_options_are_named(write, options, cause, file):
    write(build_model("resnet8", 4).state_dict(), file)
    with pytest.raises(fat.InputError, match=cause):
        fat.load(file, **{"model": "resnet8", **options})
