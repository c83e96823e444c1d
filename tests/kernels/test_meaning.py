"""The references compute what their definitions say."""

import math

import pytest
import torch
from torch.nn import functional as F

from fastcore_at import kernels
from fastcore_at.kernels.gather import gather_crops
from fastcore_at.kernels.philox import words_reference

KEY = kernels.make_key(3, 9)


def test_philox_gives_its_published_test_vector():
    assert words_reference(kernels.make_key(0), 0, 1).tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ]


def test_sign_step_by_hand():
    x = torch.tensor([[0.5, 0.5, 0.5, 1.0, 0.0, 0.5]])
    point = torch.tensor([[0.5, 0.6, 0.45, 1.0, 0.0, 0.55]])
    gradient = torch.tensor([[1e-30, 2.0, 0.0, 1.0, -1.0, math.nan]])
    moved = kernels.sign_step(point, gradient, x, 0.0625, 0.125)
    assert moved.tolist()[0] == pytest.approx([0.5625, 0.625, 0.45, 1.0, 0.0, 0.55])
    assert kernels.sign_step(point, gradient, x, 0.0625, math.inf, box=False)[0, 3] == 1.0625


@pytest.mark.parametrize("norm, order", [("linf", math.inf), ("l2", 2)])
def test_projection_meets_each_samples_own_radius(norm, order):
    x, eps = torch.full((3, 2, 4, 4), 0.5), torch.tensor([0.0, 0.1, 9.0])
    point = x + (torch.rand_like(x) - 0.5)
    moved = kernels.project(point.transpose(2, 3).contiguous().transpose(2, 3), x, eps, norm)
    assert (moved - x).flatten(1).norm(order, 1)[:2].tolist() == pytest.approx([0, 0.1], abs=1e-6)
    torch.testing.assert_close(moved[2], point[2])


@pytest.mark.parametrize("marks", [pytest.param(None), pytest.param(None, marks=pytest.mark.triton)])
@pytest.mark.parametrize("size", [1e-28, 1.0, 1e25])
def test_l2_step_has_its_length_whatever_the_gradients_scale(size, marks, device):
    x, direction = torch.full((2, 5000), 0.5, device=device), torch.randn(2, 5000, device=device)
    direction[1] = 0
    moved = kernels.l2_step(x, direction * size, x, 0.25, 1.0) - x
    torch.testing.assert_close(moved, 0.25 * F.normalize(direction), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "start, variance, fourth",
    [(kernels.bernoulli_init, 1, 1), (kernels.uniform_init, 1 / 3, 1 / 5), (kernels.normal_init, 1, 3)],
)
def test_noise_has_its_moments_and_independent_draws(start, variance, fourth):
    x = torch.zeros(4, 50_001, dtype=torch.float64)
    noise = start(x, 1.0, KEY, box=False).flatten()
    assert [float(noise.pow(n).mean()) for n in (1, 2, 4)] == pytest.approx([0, variance, fourth], 0.02, 0.01)
    others = [
        start(x, 1.0, kernels.make_key(*key), stream, False)
        for key, stream in [((4, 9), 0), ((3, 10), 0), ((3, 9), 1)]
    ]
    for other in (*others, noise.roll(1), noise.roll(4)):
        assert abs(float((noise * other.flatten()).mean())) < 0.01
    assert torch.equal(noise, start(x, 1.0, KEY, box=False).flatten())
    assert start(x, 1.0, KEY).min() == 0


def test_noise_without_a_key_follows_pytorchs_seed():
    x = torch.full((2, 64), 0.5)
    first, second = kernels.bernoulli_init(x, 0.1), kernels.bernoulli_init(x, 0.1)
    torch.manual_seed(0)
    assert torch.equal(first, kernels.bernoulli_init(x, 0.1))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("form", ["authors", "paper"])
def test_lipschitz_ratio_and_its_gradient(form):
    z, z0, h, h0 = rows = [torch.randn(3, n, dtype=torch.float64, requires_grad=True) for n in (4, 4, 6, 6)]
    x, x0 = torch.rand(2, 3, 2, 3, 3, dtype=torch.float64)
    if form == "authors":
        moved = F.mse_loss(z.softmax(1), z0.softmax(1)) + F.mse_loss(h.softmax(1), h0.softmax(1))
        expected = moved / (F.mse_loss(x, x0) + 0.125)
    else:
        expected = ((((z - z0) ** 2).sum(1) + ((h - h0) ** 2).sum(1)) / ((x - x0) ** 2).sum((1, 2, 3))).mean()
    torch.testing.assert_close(kernels.lipschitz_ratio(*rows, x, x0, form), expected, rtol=1e-12, atol=0)
    assert torch.autograd.gradcheck(lambda *rows: kernels.lipschitz_ratio(*rows, x, x0, form), rows)
    assert kernels.lipschitz_ratio(z, z, h, h, x, x, form) == 0


def test_gather_draws_every_crop_and_flip_evenly():
    image = torch.arange(1, 61, dtype=torch.uint8).view(1, 4, 5, 3)
    found = kernels.gather_batch(image, torch.zeros(3600, dtype=torch.int64), KEY, pad=1, flip=True)
    padded = F.pad(image[0].permute(2, 0, 1) / 255, (1, 1, 1, 1))
    crops = [padded[:, top : top + 4, left : left + 5] for top in range(3) for left in range(3)]
    counts = [int((found == crop).flatten(1).all(1).sum()) for crop in crops + [c.flip(2) for c in crops]]
    assert sum(counts) == 3600
    assert min(counts) > 150


def test_cutout_holes_are_centred_anywhere_and_cut_at_the_border():
    found = kernels.gather_batch(torch.ones(1, 6, 5, 1), torch.zeros(600, dtype=torch.int64), KEY, cutout=4)
    expected = torch.ones(6, 5, 6, 5)
    for u in range(6):
        for v in range(5):
            expected[u, v, max(u - 2, 0) : u + 2, max(v - 2, 0) : v + 2] = 0
    assert torch.equal(found.reshape(-1, 30).unique(dim=0), expected.view(-1, 30).unique(dim=0))


def test_a_crop_says_where_its_pixels_lie_on_the_filled_canvas():
    images = torch.rand(6, 4, 5, 3)
    found, crop = gather_crops(images, torch.arange(6), KEY, 0, 2, True, 0, 0.5)
    canvas = F.pad(images, (0, 0, 2, 2, 2, 2), value=0.5).flatten(1, 2)
    expected = canvas[torch.arange(6)[:, None], crop.pixels(4, 5)]
    assert torch.equal(found.permute(0, 2, 3, 1).flatten(1, 2), expected)


def test_gather_without_augmentation_is_indexing():
    images, index = torch.randint(256, (9, 4, 6, 3), dtype=torch.uint8), torch.tensor([8, 0, 8, 3])
    assert torch.equal(kernels.gather_batch(images, index), images[index].permute(0, 3, 1, 2) / 255)


@pytest.mark.parametrize("nesterov", [False, True])
def test_sgd_follows_torch_and_skips_an_overflow(nesterov):
    theirs = torch.nn.Parameter(torch.randn(9, dtype=torch.float64))
    optimizer = torch.optim.SGD([theirs], 0.1, 0.9, weight_decay=0.01, nesterov=nesterov)
    ours, velocity, rates = (
        theirs.detach().clone(),
        torch.zeros_like(theirs),
        theirs.new_tensor([0.1, 0.9, 0.01]),
    )
    for _ in range(3):
        theirs.grad = torch.randn_like(ours)
        optimizer.step()
        for gradient, scale in ((theirs.grad * 4, 0.25), (theirs.grad * math.inf, 0.0)):
            kernels.sgd_average(
                ours, gradient, velocity, rates, gradient_scale=ours.new_tensor(scale), nesterov=nesterov
            )
    torch.testing.assert_close(ours, theirs.detach(), rtol=1e-14, atol=0)


X = torch.rand(2, 3, 4, 4)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: kernels.sign_step(X, X, X.bfloat16(), 0.1, 0.1), "float32 or float64"),
        (lambda: kernels.sign_step(X, X[:1], X, 0.1, 0.1), "Expected shape"),
        (lambda: kernels.sign_step(X, X, X, 0.1, torch.ones(3)), "1 or 2 values"),
        (lambda: kernels.project(X, X, -1.0), "negative"),
        (lambda: kernels.project(X, X, 1.0, "l1"), "Unknown norm"),
        (lambda: kernels.uniform_init(X, 0.1, torch.zeros(2)), "make_key"),
        (lambda: kernels.lipschitz_ratio(X, X, X, X, X.clone().requires_grad_(), X), "Detach"),
        (lambda: kernels.gather_batch(X.double(), torch.arange(2)), "uint8 or float32"),
        (lambda: kernels.sgd_average(X.flatten(), X.flatten()), "together"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
