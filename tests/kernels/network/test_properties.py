"""Seeded random layers through each network operator, on the checks of test_operators."""

import random

import pytest
import torch

from fastcore_at.kernels.network.convolution import convolve, convolve_and_measure, convolve_backward
from fastcore_at.kernels.network.finish import finish_gradient
from fastcore_at.kernels.network.head import classify
from fastcore_at.kernels.network.images import pack_images
from fastcore_at.kernels.network.normalize import normalize
from fastcore_at.kernels.network.normalize_backward import normalize_backward, normalize_backward_pair
from fastcore_at.kernels.network.statistics import measure
from fastcore_at.kernels.network.tuner import preferring
from fastcore_at.kernels.network.weights import prepare_weights, running_tables
from tests.kernels.network.test_operators import HALF, Maker, check, geometry

pytestmark = pytest.mark.triton

SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(4, 60))]


def layer_calls(seed, device):
    """One call of each operator, round one random layer."""
    torch.manual_seed(seed)
    pick, make = random.Random(seed).choice, Maker(device)
    groups, size, stride = pick((1, 2, 3)), pick((1, 3, 3)), pick((1, 2))
    images, height, width = groups * pick((2, 3)), pick((1, 2, 4, 7, 8)), pick((1, 4, 5, 8, 16))
    inputs, outputs = pick((8, 16, 40, 64, 96)), pick((8, 24, 64, 128))
    shape, out_shape = (
        (images, height, width, inputs),
        (images, -(-height // stride), -(-width // stride), outputs),
    )

    def perhaps(tensor):
        return pick((None, tensor))

    def wide(*shape):
        return make.normal(*shape, dtype=torch.float32)

    def finishing():
        return make.finishing(shape, groups, pick((False, True)), pick(("", "relu", "silu")), pick(range(3)))

    layer = make.whole(outputs, size, size, inputs), None, geometry(size, stride)
    terms = perhaps(make.whole(outputs, dtype=torch.float32)), perhaps(make.whole(*out_shape))
    epilogue = pick(("", "relu", "silu")), pick((False, True)), HALF
    yield convolve, make.whole(*shape), *layer, *terms, *epilogue
    yield convolve_and_measure, make.whole(*shape), *layer, *terms, HALF, groups, *make.norm(outputs)
    yield convolve_backward, make.whole(*out_shape), *layer, height, width, *finishing()

    x, other, gradient = make.normal(3, *shape)
    table, other_table, sums = make.table(groups, inputs), make.table(groups, inputs), wide(groups, 3, inputs)
    yield measure, x, groups, *make.norm(inputs)
    yield normalize, x, table, *pick(((None, None), (other, None), (other, other_table))), *epilogue
    yield normalize_backward, gradient, table, x, sums, perhaps(other), pick((1, 2)), HALF
    yield normalize_backward_pair, gradient, sums, x, table, other, other_table, HALF
    yield finish_gradient, pick((gradient, wide(images, inputs))), height, width, *finishing()
    classes = pick((1, 2, 16, 17, 128))
    yield classify, x, wide(classes, inputs), perhaps(wide(classes)), torch.float32
    yield pack_images, list(wide(images, height, 2, width, pick((1, 3))).permute(2, 0, 4, 1, 3)), 8, HALF
    gamma, beta, mean, variance = make.norm(outputs)[:4]
    yield running_tables, [mean], [variance], [gamma], [beta], [1e-5]
    weight = wide(outputs, pick((1, 3, 16)), size, pick((1, 3))).permute(0, 2, 3, 1)
    yield prepare_weights, [weight], pick(([], [wide(outputs)])), [16], HALF, pick((False, True))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_layer(seed, device):
    kind = ("descriptors", "pointers", "descriptors", "cudnn")[seed % 4]
    with preferring(kind):
        for operator, *args in layer_calls(seed, device):
            # With no epilogue, cuDNN does it all.
            check(operator, *args, launching=kind != "cudnn")
            if seed == 0:
                torch.library.opcheck(operator.overload, args, test_utils=("test_schema", "test_faketensor"))
