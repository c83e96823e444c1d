"""Methods on the fused `ModelNetwork` against the plain one."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from fastcore_at.attacks import Noise
from fastcore_at.engine.fusion import forced
from fastcore_at.engine.network import ModelNetwork
from fastcore_at.engine.precision import LossScale
from fastcore_at.errors import InputError
from fastcore_at.kernels import make_key
from fastcore_at.kernels.launch import recording
from fastcore_at.kernels.network import tuner
from fastcore_at.kernels.network.tuner import preferring
from fastcore_at.kernels.proof import full_precision
from fastcore_at.methods import Batch, create_method
from fastcore_at.models import Normalized, build_model
from tests.engine.fusion.support import Calls, assert_same, cross_entropy, images, unsettled

METHODS = {
    "law": create_method("law"),
    "law-paper": create_method("law-paper"),
    "law-paper, clean gate": create_method("law-paper", gate_reference="clean", attack_mode="eval"),
    "fgsm-rs": create_method("fgsm-rs"),
    "pgd, eval": create_method("pgd", steps=2, attack_mode="eval"),
}


def loss_of(output):
    return cross_entropy(output.logits)


def method_step(method, model, x, dtype=None, **options):
    network, y = ModelNetwork(model, dtype or x.dtype, **options), torch.arange(len(x), device=x.device) % 5
    with network.step():
        outcome = method.loss(network, Batch(x, y, Noise(make_key(0, device=x.device))))
        gradients = torch.autograd.grad(outcome.loss, [p for p in model.parameters() if p.requires_grad])
    return [outcome.loss, outcome.logits, *gradients, *model.buffers()]


def mixed_step(model, x, dtype=None, in_step=True, **options):
    """Every kind of pass, with no sign step between them to magnify rounding."""
    network = ModelNetwork(model, dtype or x.dtype, **options)
    with network.step() if in_step else contextlib.nullcontext():
        before, _ = network.gradient(loss_of, x, mode="eval")
        slope, kept = network.gradient(loss_of, x, keep=True)
        first, second = network.each(x.flip(3), x.square())
        after, _ = network.gradient(loss_of, x, mode="eval")
        loss = loss_of(first) + 2 * loss_of(second) + (kept.features - second.features).square().mean()
        gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return [before, slope, after, first.logits, second.features, *gradients, *model.buffers()]


class NormInside(nn.Module):
    """fx can follow it in eval mode only."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)

    def forward(self, x):
        return x if self.training and x.shape[1] != 8 else self.norm(self.conv(x))


def check(step, model, x, **options):
    expected = step(copy.deepcopy(model), x, fuse=False, **options)
    with forced(), Calls() as calls:
        assert_same(step(model, x, **options), expected)
    return calls


@pytest.mark.parametrize("name", ["resnet8", "wrn-10-1"])
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_methods_take_the_same_step(name, method):
    model = unsettled(Normalized(build_model(name, 5), (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)))
    assert check(lambda *args, **options: method_step(method, *args, **options), model, images()).fused()


@pytest.mark.parametrize("in_step", [True, False])
def test_folded_weights_follow_the_running_statistics(in_step):
    assert check(mixed_step, unsettled(build_model("resnet8", 5)), images(), in_step=in_step).fused()


def test_frozen_layers_and_a_named_feature_module():
    model = unsettled(build_model("resnet8", 5))
    model.layer2[0].bn2.eval()
    assert check(mixed_step, model, images(), features="layer2.0.bn1").fused()
    (
        model.conv1.requires_grad_(False),
        model.bn1.requires_grad_(False),
        model.linear.weight.requires_grad_(False),
    )
    calls = check(lambda *args, **options: method_step(METHODS["law"], *args, **options), model, images())
    assert len(calls.of("convolution_backward")) == 8


def test_parameters_may_be_views_of_a_flat_buffer():
    model = unsettled(build_model("resnet8", 5)).to(memory_format=torch.channels_last)
    flat, start = torch.zeros(1 + sum(p.numel() for p in model.parameters()), dtype=torch.float64), 1
    for parameter in model.parameters():
        parameter.data = flat.as_strided(parameter.shape, parameter.stride(), start).copy_(parameter.data)
        start += parameter.numel()
    assert check(mixed_step, model, images()).fused()
    with forced():
        gradients = method_step(METHODS["law"], model, images())[2:]
    assert all(g.stride() == p.stride() for p, g in zip(model.parameters(), gradients, strict=False))


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize(("middle", "batch"), [(nn.MaxPool2d(2), 8), (Centred(), 4)])
def test_batches_are_joined_unless_a_layer_mixes_samples(middle, batch):
    layers = (nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), middle, nn.Conv2d(8, 8, 1), nn.SiLU())
    model = unsettled(
        nn.Sequential(Centred(), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    )
    calls = check(mixed_step, model, images())
    assert max(len(args[0]) for args in calls.of("convolve_and_measure")) == batch


def test_batches_of_different_sizes_run_apart():
    def step(model, x, **options):
        return [output.logits for output in ModelNetwork(model, x.dtype, **options).each(x, x[:2])]

    assert check(step, unsettled(build_model("resnet8", 5)), images()).fused()


def test_a_step_prepares_once_and_attacks_compute_no_weight_gradient():
    model = unsettled(build_model("resnet8", 5))
    with forced(), Calls() as calls:
        method_step(create_method("pgd", steps=3, attack_mode="eval"), model, images())
        assert (len(calls.of("running_tables")), len(calls.of("prepare_weights"))) == (1, 2)
        assert len(calls.of("convolution_backward")) == 9
    with forced(), Calls() as calls:
        method_step(METHODS["law-paper"], model, images())
        assert (len(calls.of("prepare_weights")), len(calls.of("convolution_backward"))) == (1, 2 * 9)


def test_an_eval_attack_keeps_only_bit_masks():
    model, saved = unsettled(build_model("resnet8", 5)), []
    with forced(), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ModelNetwork(model, torch.float64).gradient(loss_of, images(), mode="eval")
    assert [tensor.dtype for tensor in saved if tensor.ndim == 4] == [torch.uint8] * 7


@pytest.mark.parametrize(("fuse", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
def test_weights_are_prepared_afresh_after_a_step(fuse, dtype):
    model, x = build_model("resnet8", 5).eval(), images().float()
    network = ModelNetwork(model, dtype, fuse=fuse)
    with forced(), torch.autocast("cpu"):
        with network.step():
            network(x)
        model.conv1.weight.data.zero_()
        outside = network(x).logits
        with network.step():
            assert torch.equal(network(x).logits, outside)
    assert_same([outside[0]], [outside[1]], 1e-6)


def test_the_plain_model_casts_each_weight_once_a_step_and_keeps_its_gradient():
    model, x = build_model("resnet8", 5), images().float()
    network, weight = ModelNetwork(model, torch.bfloat16, fuse=False), model.conv1.weight
    with network.step():
        with torch.no_grad():
            network(x)
        with Calls() as calls:
            network.gradient(loss_of, x)
            outputs = network.each(x, x)
        (gradient,) = torch.autograd.grad(sum(map(loss_of, outputs)), weight)
    assert sum(args[0] is weight for args in calls.of("_to_copy")) == 1
    assert_same([gradient], torch.autograd.grad(2 * loss_of(network(x)), weight), 0.01)


def test_the_loss_scale_is_taken_out_of_an_attack_gradient():
    model, x = build_model("resnet8", 5).eval(), images().float()
    with forced():
        scaled, plain = (
            ModelNetwork(model, torch.float32, scale).gradient(loss_of, x)[0]
            for scale in (LossScale(x.device), None)
        )
    assert_same([scaled], [plain], 1e-6)


@pytest.mark.parametrize("name", ["resnet8", "wrn-10-1"])
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("size", [1.0, 1e-9])
def test_fp8_attacks_point_the_same_way_at_any_size_of_loss(name, mode, size):
    model, x = unsettled(build_model(name, 5)).float(), images(8, 3, 16, 16).float()
    exact, _ = ModelNetwork(model, torch.float32).gradient(loss_of, x, mode=mode)
    network = ModelNetwork(model, torch.bfloat16, fp8=True)
    with forced(), Calls() as calls:
        rough, _ = network.gradient(lambda output: size * loss_of(output), x, mode=mode)
    assert sum(args[0].dtype == torch.float8_e5m2 for args in calls.of("convolve_backward")) == 8
    assert (rough.sign() * exact).sum() > 0.8 * exact.abs().sum()
    assert (rough.norm() / exact.norm()).item() == pytest.approx(size, rel=0.1, abs=0)
    with forced(), Calls() as calls:
        network(x), network.gradient(loss_of, x, keep=True)
    assert all(args[0].dtype == torch.bfloat16 for args in calls.of("convolve", "convolve_and_measure"))


def test_fp8_needs_a_16_bit_network():
    with pytest.raises(InputError, match="bf16 or fp16"):
        ModelNetwork(build_model("resnet8", 5), torch.float32, fp8=True)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "form"), [("resnet8", "descriptors"), ("wrn-10-1", "pointers"), ("resnet8", "cudnn")]
)
def test_a_whole_step_on_the_kernels(device, name, form):
    model, x = unsettled(build_model(name, 5)).to(device), images(2, 3, 8, 8).to(device)
    expected = mixed_step(copy.deepcopy(model), x, fuse=False)
    with full_precision(), preferring(form), recording() as launches:
        results = mixed_step(model.float(), x.float())
    assert len(launches) > 100
    assert_same(
        [result.to(other.dtype) for result, other in zip(results, expected, strict=True)], expected, 1e-3
    )


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("resnet8", torch.float16),
        *(pytest.param(name, torch.bfloat16, marks=pytest.mark.gpu) for name in ("resnet18", "wrn-16-2")),
    ],
)
def test_a_whole_law_step_on_the_kernels_errs_like_autocast(device, name, dtype):
    shape = (4, 3, 8, 8) if device.type == "cpu" else (128, 3, 32, 32)
    model, x = build_model(name, 5).to(device), images(*shape).float().to(device)
    # With no step the adversarial batch is the random start, so that no sign can flip.
    method = create_method("law", step_scale=0)
    exact = method_step(method, copy.deepcopy(model).double(), x.double(), fuse=False)
    errors = []
    for fuse in (True, False):
        results = method_step(method, copy.deepcopy(model), x, dtype, fuse=fuse)
        errors.append(torch.cat([(a - b).flatten() for a, b in zip(results, exact, strict=True)]).norm())
    assert errors[0] <= 3 * errors[1]


def test_statistics_that_move_in_an_unfused_layer_are_folded_afresh():
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    check(mixed_step, unsettled(nn.Sequential(nn.Conv2d(3, 8, 3), NormInside(), *head)), images())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "fp8"), [("law", False), ("law-paper", False), ("pgd, eval", False), ("pgd, eval", True)]
)
def test_resnet18_proves_itself_and_replays_bit_for_bit(name, fp8):
    if fp8 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs compute capability 8.9")
    model = build_model("resnet18", 10).cuda().to(memory_format=torch.channels_last)
    x, y = torch.rand(128, 3, 32, 32, device="cuda"), torch.randint(10, (128,), device="cuda")
    network, key = ModelNetwork(model, torch.bfloat16, fp8=fp8), make_key(0, device="cuda")
    start = copy.deepcopy(model.state_dict())

    def step():
        model.load_state_dict(start)
        with network.step():
            loss = METHODS[name].loss(network, Batch(x, y, Noise(key))).loss
            return torch.autograd.grad(loss, list(model.parameters()))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        eager = step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    for _ in range(10):
        graph.replay()
        assert all(map(torch.equal, replayed, eager))
    assert not tuner.rejected
