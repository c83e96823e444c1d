"""Each Triton body against its reference, element by element, at sizes that do not fill the tiles."""

import pytest
import torch
from torch.nn import functional as F

from fastcore_at.kernels.launch import INTERPRETING, recording, tensors_in
from fastcore_at.kernels.network.convolution import convolve, convolve_and_measure, convolve_backward
from fastcore_at.kernels.network.finish import finish_gradient
from fastcore_at.kernels.network.head import classify
from fastcore_at.kernels.network.images import pack_images
from fastcore_at.kernels.network.normalize import normalize
from fastcore_at.kernels.network.normalize_backward import normalize_backward, normalize_backward_pair
from fastcore_at.kernels.network.statistics import measure
from fastcore_at.kernels.network.tuner import preferring
from fastcore_at.kernels.network.weights import prepare_weights, running_tables
from fastcore_at.kernels.proof import with_copies

pytestmark = pytest.mark.triton

HALF = torch.float16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture
def make(device):
    return Maker(device)


class Maker:
    def __init__(self, device):
        self.device = device

    def normal(self, *shape, dtype=HALF):
        return torch.randn(*shape, device=self.device).to(dtype)

    def whole(self, *shape, dtype=HALF):
        """Small integers, whose products and sums are exact, so that no rounding can flip a gate."""
        return torch.randint(-1, 2, shape, device=self.device).float().to(dtype)

    def table(self, groups, channels):
        return self.normal(groups, 4, channels, dtype=torch.float32)

    def gate(self, kind, *shape):
        if kind == "relu":
            return torch.randint(256, (*shape[:-1], shape[-1] // 8), dtype=torch.uint8, device=self.device)
        return self.normal(*shape) if kind else None

    def norm(self, channels):
        gamma, beta, mean, spread = self.normal(4, channels, dtype=torch.float32)
        return gamma, beta, mean, spread.abs(), torch.tensor(3, device=self.device), 0.1, 1e-5

    def finishing(self, shape, groups, addend, gate, terms):
        operands = [self.normal(*shape) if addend else None, self.gate(gate, *shape)]
        for term in range(2):
            operands += (self.normal(*shape), self.table(groups, shape[-1])) if term < terms else (None, None)
        return (*operands, HALF)


def check(operator, *args, tolerance=2e-3, launching=True):
    assert operator.accepts(*args)
    results, before = [], [tensor.clone() for tensor in tensors_in(args)]
    with recording() as launches:
        for body in (operator.triton, operator.reference):
            own = with_copies(args, operator.mutated)
            results.append(list(tensors_in([body(*own), *(own[i] for i in operator.mutated)])))
    assert launches or not launching
    assert all(
        torch.equal(now.float(), then.float()) for now, then in zip(tensors_in(args), before, strict=True)
    )
    for ours, theirs in zip(*results, strict=True):
        assert ours.is_contiguous() and theirs.is_contiguous()
        if ours.is_floating_point() and ours.numel():
            assert ours.dtype == theirs.dtype
            size = theirs.float().square().mean().sqrt().item()
            torch.testing.assert_close(ours.float(), theirs.float(), rtol=tolerance, atol=tolerance * size)
        else:
            assert torch.equal(ours, theirs)
    return launches


def geometry(size, stride):
    return [stride, stride, size // 2, size // 2, 1, 1, 1]


def check_form(form, operator, *args):
    if form == "descriptors" and args[0].is_cuda and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("descriptors need compute capability 9.0")
    with preferring(form):
        launches = check(operator, *args)
    assert launches[0].options.get("DESCRIPTORS") == {"pointers": False, "descriptors": True}.get(form)


# (form, images, height, width, inputs, outputs, size, stride)
LAYERS = [
    ("pointers", 2, 9, 15, 8, 24, 3, 1),
    ("pointers", 4, 7, 9, 40, 72, 3, 2),
    ("pointers", 2, 6, 5, 128, 128, 3, 2),
    ("pointers", 2, 5, 8, 24, 8, 1, 2),
    ("pointers", 2, 1, 3, 72, 136, 1, 1),
    ("descriptors", 2, 16, 16, 64, 64, 3, 1),
    ("descriptors", 6, 4, 4, 128, 128, 3, 1),
    ("descriptors", 6, 8, 16, 32, 96, 3, 2),
    ("descriptors", 2, 2, 8, 96, 160, 3, 1),
    ("cudnn", 2, 7, 5, 8, 24, 3, 2),
]


@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_convolution_with_bias_residual_and_activation(make, layer, activation):
    form, images, height, width, inputs, outputs, size, stride = layer
    x, weight = make.whole(images, height, width, inputs), make.whole(outputs, size, size, inputs)
    residual = make.whole(images, -(-height // stride), -(-width // stride), outputs)
    bias = make.whole(outputs, dtype=torch.float32) / 2
    check_form(
        form, convolve, x, weight, None, geometry(size, stride), bias, residual, activation, True, HALF
    )


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_convolution_with_statistics_for_each_group(make, layer):
    form, images, height, width, inputs, outputs, size, stride = layer
    x, weight = make.normal(images, height, width, inputs), make.normal(outputs, size, size, inputs)
    x[images // 2 :] += 1
    operands = (x, weight, None, geometry(size, stride), None, None, HALF)
    check_form(form, convolve_and_measure, *operands, 2, *make.norm(outputs))


@pytest.mark.parametrize("layer", [*LAYERS, ("descriptors", 2, 7, 15, 72, 64, 3, 2)], ids=str)
@pytest.mark.parametrize("epilogue", [(True, "relu", 2), (False, "silu", 0), (False, "", 1)], ids=str)
def test_data_gradient_with_its_epilogue(make, layer, epilogue):
    form, images, height, width, inputs, outputs, size, stride = layer
    gradient = make.whole(images, -(-height // stride), -(-width // stride), outputs)
    operands = (
        gradient,
        make.whole(outputs, size, size, inputs),
        None,
        geometry(size, stride),
        height,
        width,
    )
    finishing = make.finishing((images, height, width, inputs), 2, *epilogue)
    check_form(form, convolve_backward, *operands, *finishing)


@pytest.mark.parametrize("form", ["pointers", "descriptors"])
def test_fp8_products(make, form):
    if make.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs compute capability 8.9")
    weight, scale = make.whole(64, 3, 3, 64, dtype=E4M3), 2 ** make.whole(64, dtype=torch.float32)
    x, gradient = make.whole(3, 4, 4, 64, dtype=E4M3), make.whole(3, 4, 4, 64, dtype=E5M2)
    check_form(form, convolve, x, weight, scale, geometry(3, 1), None, None, "relu", True, HALF)
    finishing = (gradient, make.gate("relu", 3, 4, 4, 64), None, None, None, None, HALF)
    check_form(
        form, convolve_backward, gradient, weight.transpose(0, 3), scale, geometry(3, 1), 4, 4, *finishing
    )


def test_convolutions_that_only_cudnn_serves(make):
    x, weight, grouped = make.whole(2, 9, 7, 16), make.whole(16, 5, 3, 4), [2, 1, 2, 2, 1, 2, 4]
    check(convolve, x, weight, None, grouped, make.whole(16, dtype=torch.float32), None, "relu", True, HALF)
    finishing = make.finishing(x.shape, 1, True, "relu", 1)
    check(convolve_backward, make.whole(2, 5, 7, 16), weight, None, grouped, 9, 7, *finishing)


@pytest.mark.parametrize("shape", [(3, 1, 2, 8), (3, 13, 11, 72)])
def test_statistics(make, shape):
    check(measure, make.normal(*shape), 3, *make.norm(shape[-1]), tolerance=1e-4)


def test_variance_survives_a_large_mean(make):
    x = 1000 + make.normal(4, 17, 19, 8, dtype=torch.float32)
    table = measure.triton(x, 1, *make.norm(8))
    expected = (x.double().var((0, 1, 2), correction=0) + 1e-5).rsqrt()
    torch.testing.assert_close(table[0, 1].double(), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("activation", ["", "relu", "silu"])
@pytest.mark.parametrize("tables", [(True, None), (True, False), (True, True), (False, True)], ids=str)
def test_normalize(make, activation, tables):
    operands = []
    for has_table in tables:
        operands += (
            None if has_table is None else make.normal(4, 9, 11, 72),
            make.table(2, 72) if has_table else None,
        )
    check(normalize, *operands, activation, True, HALF)


def test_relu_keeps_a_nan(make):
    x = make.normal(1, 2, 2, 8)
    x[0, 1, 1, 3] = torch.nan
    assert torch.equal(normalize.triton(x, None, None, None, "relu", False, HALF)[0].isnan(), x.isnan())


def test_normalize_backward(make):
    (gradient, x, other), sums = (
        make.normal(3, 4, 9, 11, 24),
        make.normal(2, 3, 24, dtype=torch.float32) * 100,
    )
    check(normalize_backward, gradient, make.table(2, 24), x, sums, other, 2, HALF)
    check(normalize_backward, gradient, make.table(1, 24), None, None, None, 0, HALF)
    check(normalize_backward_pair, gradient, sums, x, make.table(2, 24), other, make.table(2, 24), HALF)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("epilogue", [(True, "relu", 2), (False, "silu", 1), (True, "", 0)], ids=str)
def test_finish_gradient(make, pooled, epilogue):
    shape = (4, 9, 11, 72)
    gradient = make.normal(4, 72, dtype=torch.float32) if pooled else make.normal(*shape)
    check(finish_gradient, gradient, 9, 11, *make.finishing(shape, 2, *epilogue))


@pytest.mark.parametrize(("channels", "classes", "biased"), [(24, 3, True), (520, 37, False)])
def test_head(make, channels, classes, biased):
    weight, bias = (
        make.normal(classes, channels, dtype=torch.float32),
        make.normal(classes, dtype=torch.float32),
    )
    check(
        classify,
        make.normal(3, 5, 7, channels),
        weight,
        bias if biased else None,
        torch.float32,
        tolerance=1e-5,
    )


def test_pack_images_of_any_strides(make):
    first, second = make.normal(2, 3, 11, 9, 26, dtype=torch.float32)
    batches = [first[..., ::2], second[..., :13].contiguous(memory_format=torch.channels_last)]
    check(pack_images, batches, 16, HALF, tolerance=0)


@pytest.mark.parametrize("layers", [1, 35])
def test_running_tables(make, layers):
    norms = [make.norm(264 if layer == 0 else 8) for layer in range(layers)]
    gammas, betas, means, variances, *_ = map(list, zip(*norms, strict=True))
    check(
        running_tables,
        means,
        variances,
        gammas,
        betas,
        [0.1 * (n + 1) for n in range(layers)],
        tolerance=1e-5,
    )


@pytest.mark.parametrize("folded", [False, True])
def test_prepare_weights_in_either_layout(make, folded):
    shapes = [(5, 3, 7, 7), (3, 136, 3, 3), (2, 8, 3, 1), *[(1, 8, 1, 1)] * 31]
    weights = [make.normal(*shape, dtype=torch.float32) for shape in shapes]
    weights[1] = weights[1].contiguous(memory_format=torch.channels_last)
    factors = [make.normal(len(weight), dtype=torch.float32) for weight in weights] if folded else []
    depths = [8, 136, *[8] * 32]
    check(
        prepare_weights,
        [w.permute(0, 2, 3, 1) for w in weights],
        factors,
        depths,
        HALF,
        False,
        tolerance=1e-3,
    )


def test_prepare_weights_scales_each_row(make):
    weight = F.pad(make.normal(7, 3, 3, 16), (0, 0, 0, 0, 0, 0, 0, 1))
    # The interpreter's casts to e4m3 are inexact, so there only the scaling is checked.
    dtype, tolerance = (
        (HALF, 2e-3) if INTERPRETING or torch.cuda.get_device_capability() < (8, 9) else (E4M3, 0.13)
    )
    check(prepare_weights, [weight, weight.transpose(0, 3)], [], [16, 8], dtype, True, tolerance=tolerance)
