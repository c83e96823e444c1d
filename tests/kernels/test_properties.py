"""Seeded random calls of each public kernel: Triton equals the reference, and both keep their promises."""

import math
import random
from unittest import mock

import pytest
import torch

from fastcore_at import kernels
from fastcore_at.kernels.launch import recording
from tests.support.tape import tensors_in

SIDES = (1, 1, 2, 3, 7, 16, 17, 41)
ODD_VALUES = (math.nan, math.inf, -math.inf, 0.0, 3e38, 1e-38)


class Trial(random.Random):
    """Draws arguments, and makes calls that are checked against the reference if they are Triton's."""

    device, on_triton = torch.device("cpu"), False

    def shape(self):
        return self.choice((1, 2, 5)), *self.choices(SIDES, k=self.choice((1, 2)))

    def image_shape(self):
        return self.choice((1, 2, 5)), self.choice((1, 3)), *self.choices(SIDES, k=2)

    def restrided(self, values):
        """The same values, in any order of axes, perhaps with gaps, at any alignment."""
        order = self.choice([range(values.ndim), self.sample(range(values.ndim), values.ndim)])
        order = self.choice([order, (0, *range(2, values.ndim), 1)]) if values.ndim > 1 else order
        gap, offset = self.choice((1, 1, 2)), self.randrange(4)
        strides = [gap * s for s in torch.empty_permuted(values.shape, tuple(order)).stride()]
        room = values.new_zeros(offset + gap * values.numel(), device=self.device)
        return room.as_strided(values.shape, strides, offset).copy_(values)

    def images(self, shape=None):
        shape = shape or self.choice((self.shape, self.image_shape))()
        return self.restrided((torch.rand(shape) * 1.4 - 0.2).clamp(0, 1))

    def spoilt(self, values, odd=ODD_VALUES):
        odd = torch.tensor(odd)[torch.randint(len(odd), values.shape)]
        return torch.where(torch.rand(values.shape) < self.choice((0, 0.02, 0.5)), odd, values)

    def gradient(self, x):
        values = self.spoilt(torch.randn(x.shape) * self.choice((1e-25, 1e-3, 1, 1e25)))
        return self.restrided(values.to(self.choice((torch.float32, torch.float16, torch.bfloat16))))

    def amount(self, x):
        size = self.choice((0.0, 1e-4, 8 / 255, 0.5, 40.0))
        values = (torch.rand(self.choice((1, len(x)))) * size).masked_fill_(torch.rand(1) < 0.2, 0)
        return self.choice((size, self.restrided(values)))

    def key(self):
        seed, step = (self.choice((0, 1, -1, 2**63 - 1, self.getrandbits(62))) for _ in range(2))
        return kernels.make_key(seed, step, self.device), self.choice((0, 1, 16, 2**31, 2**32 + 5, -1))

    def call(self, function, *args, atol=2e-6, rtol=0.0, **options):
        before = [tensor.detach().clone() for tensor in tensors_in(args)]
        with recording() as launches:
            found = function(*args, **options)
        torch.testing.assert_close(tensors_in(args), before, rtol=0, atol=0, equal_nan=True)
        assert bool(launches) == self.on_triton
        if self.on_triton:
            with mock.patch("fastcore_at.kernels.operator.runs_triton", return_value=False):
                expected = function(*args, **options)
            torch.testing.assert_close(found, expected, rtol=rtol, atol=atol, equal_nan=True)
        return found


@pytest.fixture(
    params=[
        *(("reference", seed) for seed in range(25)),
        *(pytest.param(("triton", seed), marks=pytest.mark.triton) for seed in range(25, 33)),
        *(
            pytest.param(("triton", seed), marks=[pytest.mark.triton, pytest.mark.exhaustive])
            for seed in range(33, 150)
        ),
    ],
    ids=lambda param: "{}-{}".format(*param),
)
def trial(request, device, monkeypatch):
    body, seed = request.param
    torch.manual_seed(seed)
    made = Trial(seed)
    if body == "triton":
        made.device, made.on_triton = device, True
    else:
        monkeypatch.setattr("fastcore_at.kernels.operator.runs_triton", lambda device: False)
    return made


def in_box(x):
    return bool(((x >= 0) & (x <= 1)).all())


def distance(point, x, norm):
    return (point.double() - x).flatten(1).norm(math.inf if norm == "linf" else 2, 1)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_steps_and_projections_end_in_the_ball_and_the_box(trial, norm):
    x, box = trial.images(), trial.random() < 0.7
    point = trial.restrided(x.cpu() + torch.randn(x.shape) * trial.choice((0, 0.01, 1)))
    eps, step = trial.amount(x), kernels.sign_step if norm == "linf" else kernels.l2_step
    rounding = 2e-7 * math.sqrt(x[0].numel())
    for moved in (
        trial.call(step, point, trial.gradient(x), x, trial.amount(x), eps, box, rtol=1e-5, atol=2e-5),
        trial.call(kernels.project, point, x, eps, norm, box),
    ):
        assert (distance(moved, x, norm) <= eps * (1 + 1e-5) + rounding).all()
        assert in_box(moved) or not box
    torch.testing.assert_close(kernels.project(moved, x, eps, norm, box), moved, rtol=1e-5, atol=1e-6)
    assert torch.equal(trial.call(step, point, trial.gradient(x), x, 0.1, 0.0, box), x)


def test_a_plane_step_stays_in_the_box_and_never_passes_the_plane(trial):
    point, norm = trial.images(), trial.choice(("linf", "l2"))
    gradient = trial.spoilt(torch.randn(point.shape), ODD_VALUES[:4]) * trial.choice((1e-20, 1, 1e20))
    slope = gradient.nan_to_num(0, 0, 0).flatten(1).double()
    height = slope.abs().sum(1) * torch.tensor(trial.choices((0, 1e-3, -0.01, 0.05, 3, -3), k=len(point)))
    given = point, trial.restrided(gradient), trial.restrided(height.float()), norm
    move = trial.call(kernels.plane_step, *given, atol=1e-4)
    assert in_box(point + move)
    covered = -(slope * move.cpu().flatten(1)).sum(1) * height.sign()
    assert ((covered >= 0) & (covered <= height.abs() * 1.001)).all()
    assert not move[height == 0].any()


def test_starts_stay_near_and_follow_their_key(trial):
    x, scale, (key, stream) = trial.images(), trial.choice((1e-3, 8 / 255, 2.0)), trial.key()
    for start, reach in ((kernels.bernoulli_init, 1), (kernels.uniform_init, 1), (kernels.normal_init, 5.8)):
        point = trial.call(start, x, scale, key, stream, atol=1e-5)
        assert in_box(point) and (distance(point, x, "linf") <= reach * scale + 1e-7).all()
        assert torch.equal(start(x, scale, key, stream % 2**32), point)
        assert torch.equal(start(x, 0.0, key, stream), x)


def test_the_ratio_is_symmetric_and_not_negative(trial):
    x, form = trial.images(), trial.choice(("authors", "paper"))
    other, dtype = trial.images(x.shape), trial.choice((torch.float32, torch.float16))
    widths = [width for width in trial.choices((1, 3, 10, 16, 100, 513), k=2) for _ in range(2)]
    rows = [trial.restrided(torch.randn(len(x), n).to(dtype) * trial.choice((1, 3, 30))) for n in widths]

    def with_gradients(*args):
        leaves = [row.detach().requires_grad_() for row in args[:4]]
        ratio = kernels.lipschitz_ratio(*leaves, *args[4:], form)
        return ratio.detach(), *torch.autograd.grad(ratio / ratio.detach().clamp_min(1), leaves)

    ratio, *slopes = trial.call(with_gradients, *rows, x, other, rtol=1e-4 if dtype.itemsize == 4 else 2e-3)
    assert ratio >= 0 and all(slope.isfinite().all() for slope in slopes)
    swapped = with_gradients(rows[1], rows[0], rows[3], rows[2], other, x)
    torch.testing.assert_close(swapped[:3], (ratio, slopes[1], slopes[0]), rtol=2e-3, atol=2e-6)


def test_a_batch_holds_only_its_own_images_pixels(trial):
    count, channels, height, width = trial.image_shape()
    # Image n has levels from 10n + 1 to 10n + 9.
    levels = torch.randint(1, 10, (count, height, width, channels)) + 10 * torch.arange(count).view(
        -1, 1, 1, 1
    )
    images = trial.choice((levels.byte(), levels / 255)).to(trial.device)
    index = torch.tensor(trial.choices((*range(count), -1, count, 2**40, -(2**62)), k=trial.choice((1, 6))))
    options = {
        "pad": trial.choice((0, 1, 4, 50)),
        "flip": trial.random() < 0.5,
        "cutout": trial.choice((0, 1, 8, 99)),
    }
    batch = trial.call(kernels.gather_batch, images, trial.restrided(index), *trial.key(), **options)
    found = (batch.cpu() * 255).round().long()
    assert found.shape == (len(index), channels, height, width)
    assert ((found == 0) | (found // 10 == index.view(-1, 1, 1, 1))).all()
    if not options["pad"] and not options["cutout"]:
        assert found[(index >= 0) & (index < count)].all()


def test_auto_augment_gives_8_bit_levels_from_any_values(trial):
    x = trial.restrided(trial.spoilt(torch.rand(trial.image_shape())))
    augmented = trial.call(kernels.auto_augment, x, *trial.key(), cutout=trial.choice((0, 3)))
    assert augmented.shape == x.shape and in_box(augmented)
    torch.testing.assert_close(augmented, (augmented * 255).round() / 255)


def test_a_skipped_step_and_a_closed_gate_change_nothing(trial):
    size, offset = trial.choice((1, 16, 1000, 1025, 3000)), trial.randrange(4)
    scale, blend = (trial.choice((0.0, -1.0, math.nan, 0.25, 0.25, 1.0)) for _ in range(2))
    buffers, nesterov = torch.randn(4, offset + size), trial.random() < 0.5
    buffers[1] = trial.spoilt(buffers[1], ODD_VALUES[:1])

    def stepped(buffers, amounts):
        weights, gradient, velocity, average = (buffer.clone()[offset:] for buffer in buffers)
        options = {
            "gradient_scale": amounts[3],
            "average": average,
            "blend": amounts[4],
            "nesterov": nesterov,
        }
        kernels.sgd_average(weights, gradient, velocity, amounts[:3], **options)
        return torch.stack((weights, gradient, velocity, average))

    amounts = torch.tensor([0.1, 0.9, 0.01, scale, blend])
    after = trial.call(stepped, buffers.to(trial.device), amounts.to(trial.device)).cpu()
    kept = after.isclose(buffers[:, offset:], 0, 0, equal_nan=True).all(1).tolist()
    assert kept == [not scale > 0, True, not scale > 0, not blend > 0]


NAN_CALLS = {
    "sign_step": lambda point, x: kernels.sign_step(point, x - 0.5, x, 0.1, 0.05),
    "l2_step": lambda point, x: kernels.l2_step(point, x - 0.5, x, 0.1, 0.05),
    "plane_step": lambda point, x: kernels.plane_step(point, x - 0.5, x[:, 0]),
    "uniform_init": lambda point, x: kernels.uniform_init(point, 0.1, kernels.make_key(0, device=x.device)),
    "lipschitz_ratio": lambda point, x: kernels.lipschitz_ratio(x, 1 - x, x, 1 - x, point, x, "paper"),
}


@pytest.mark.triton
@pytest.mark.parametrize("name", NAN_CALLS)
def test_a_nan_in_an_image_is_never_hidden(name, device):
    trial = Trial(0)
    trial.on_triton = True
    point, x = torch.rand(2, 3, 40, device=device)
    # A proof on finite values, which the later call shares.
    NAN_CALLS[name](point, x)
    point[1, 7] = math.nan
    assert trial.call(NAN_CALLS[name], point, x, atol=1e-5).isnan().any()
