import subprocess
import sys

import pytest
import torch

from fastcore_at import InputError
from fastcore_at.models import build_model, names, zoo

PUBLISHED_SIZES = {
    "resnet18": 11_173_962,
    "preactresnet18": 11_172_170,
    "preactresnet18-las": 11_171_146,
    "preactresnet18-robustbench": 11_171_146,
    "wrn-34-10": 46_160_474,
    "wrn-28-10": 36_479_194,
    "resnet50": 23_520_842,
}


@pytest.mark.parametrize("name", PUBLISHED_SIZES)
def test_parameter_counts_are_the_published_ones(name):
    with torch.device("meta"):
        assert (
            sum(parameter.numel() for parameter in build_model(name, 10).parameters())
            == PUBLISHED_SIZES[name]
        )


@pytest.mark.parametrize(
    "name, key",
    [
        ("resnet18", "layer2.0.shortcut.1.running_mean"),
        ("preactresnet18", "layer4.0.shortcut.0.weight"),
        ("wrn-16-1", "block2.layer.0.convShortcut.weight"),
    ],
)
def test_keys_are_the_published_ones(name, key):
    with torch.device("meta"):
        assert key in build_model(name, 10).state_dict()


@pytest.mark.parametrize("name", ["resnet8", *PUBLISHED_SIZES, "timm:resnet10t"])
@pytest.mark.parametrize("shape", [(1, 8, 8), (5, 37, 21)])
def test_any_shape_and_class_count(name, shape):
    with torch.device("meta"):
        assert build_model(name, 7, shape[0])(torch.empty(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize(
    "name", ["torchvision:resnet18", "torchvision:googlenet", "tests.support.tiny:tiny_resnet"]
)
def test_outside_models_return_logits(name):
    assert build_model(name, 7)(torch.rand(2, 3, 32, 32)).shape == (2, 7)


@pytest.mark.parametrize(
    "name, cause",
    [
        ("resnet19", "Unknown model"),
        ("wrn-32-10", "6n.*is wrn-34-10"),
        ("wrn-100000-100000", "too large"),
        ("wrn-1006-1", "too large"),
        ("wrn-10-1000", "too large"),
        pytest.param(f"wrn-10-{'9' * 5000}", "too large", id="5,000 digits"),
        ("torchvision:nope", "no classifier"),
        ("timm:nope", "no model"),
        ("timm:resnet18.nope", "no model"),
        ("nowhere:make", "Cannot import"),
        ("builtins:dict", "must return an nn.Module"),
        ("builtins:len", "failed"),
    ],
)
def test_bad_names_are_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        build_model(name, 10)


@pytest.mark.parametrize("name", ["resnet8", "resnet18"])
def test_a_silu_form_has_the_same_keys_and_no_relu(name):
    smooth = build_model(f"{name}-silu", 10)
    assert smooth.state_dict().keys() == build_model(name, 10).state_dict().keys()
    called = {getattr(node.target, "__name__", "") for node in torch.fx.symbolic_trace(smooth).graph.nodes}
    assert "silu" in called and "relu_" not in called


def test_names_are_checked_without_pytorch():
    assert tuple(zoo._BUILDERS) == names.BUILT_IN
    modules = "fastcore_at.models.names, fastcore_at.evaluation.names"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
