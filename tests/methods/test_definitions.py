"""Each method's weights, statistics, average and state equal its transcription's, in float64."""

import contextlib
import copy

import pytest
import torch

import fastcore_at as fat
from fastcore_at.engine import fusion
from fastcore_at.loaders import ImageSet
from fastcore_at.loaders.resident import ResidentFeed
from fastcore_at.loaders.training_feed import Augmentation
from fastcore_at.methods import METHODS, Output, create_method
from fastcore_at.methods.regularizers import REGULARIZERS
from tests.methods.cases import CASES, SEEDS
from tests.methods.support import SHAPE, Draws, images, undecided_resnet
from tests.methods.transcriptions import law
from tests.support.tiny import assert_same_state, sgd

# An odd number of batches, so that a count within the epoch differs from one within the run.
SIZES = (10, 10, 6)
SAMPLES, PAD, TOLERANCE = sum(SIZES), 2, 1e-9
STATE_NAMES = {"start": "delta", "canvas": "delta", "momenta": "momentum"}


def optimizer_for(model):
    return sgd(model, lr=0.01)


def set_rate(optimizer, case, epoch):
    if case.rates:
        optimizer.param_groups[0]["lr"] = case.rates[epoch]


def own_loop(step, optimizer, case, draws):
    """Trains through step(x, y, index). Yields each batch, its loss and what else the transcription needs."""
    judge = undecided_resnet().double().train(case.method != "ckpt")
    for epoch in range(case.epochs):
        draws.orders.append(torch.randperm(SAMPLES))
        set_rate(optimizer, case, epoch)
        for number, index in enumerate(draws.orders[epoch].split(SIZES), len(SIZES) * epoch):
            # Right answers on faint images open the gate. Wrong answers make the loss jump.
            brightness = 0.1 if number % 2 else (torch.rand(len(index), 1, 1, 1) * 1.5).clamp(max=1)
            x = images(len(index), dtype=torch.float64) * brightness
            judge.load_state_dict(step.model.state_dict())
            y = judge(x).argmin(1) if number % 7 == 3 else judge(x).argmax(1)
            yield (x, y, index), float(step(x, y, index)["loss"]), {}


def resident_loop(step, case, draws, pixels):
    """Trains on crops and flips from the device's own feed."""
    data = ImageSet(pixels.movedim(1, -1).contiguous().numpy(), torch.randint(4, (SAMPLES,)).numpy())
    feed = ResidentFeed(data, Augmentation(PAD, flip=True, fill=0.5), torch.device("cpu"), torch.float64)
    step.begin(pixels.double(), SIZES[0], PAD)
    for epoch in range(case.epochs):
        feed.begin(epoch)
        draws.orders.append(torch.from_numpy(feed.order.indices(epoch)))
        for size in SIZES:
            x, y, index, crop = feed.draw(size, step.key, advance=0)
            step.prepare(feed, size)()
            yield (x, y, index), float(step.metrics.last_step()["loss"]), {"places": crop.places.tolist()}


def method_state(step):
    state = {key[7:]: value for key, value in step.state_dict().items() if key.startswith("method.")}
    if "canvas" in state:
        state["canvas"] = state["canvas"].unflatten(1, (SHAPE[1] + 2 * PAD, -1)).movedim(-1, 1)
    return {STATE_NAMES.get(key, key): value for key, value in state.items()}


def second_network(state):
    """Its weights and statistics in order, without the optimiser's."""
    keys = (key for key in state if "." in key and ".adam." not in key and ".sgd." not in key)
    return [state[key].clone() for key in keys]


@pytest.mark.parametrize("program", ["plain", "fused"])
@pytest.mark.parametrize("name", CASES)
def test_training_equals_the_definition(name, program, monkeypatch):
    case, draws, seed = CASES[name], Draws(monkeypatch), SEEDS.get(name, 0)
    torch.manual_seed(seed)
    ours = undecided_resnet().double()
    theirs, constants = copy.deepcopy(ours), dict(case.constants)
    extent = {"samples": SAMPLES, "epochs": case.epochs, "batches_per_epoch": len(SIZES)}
    with fusion.forced() if program == "fused" else contextlib.nullcontext():
        optimizer = optimizer_for(ours)
        step = fat.make_step(ours, optimizer, case.method, seed=seed, **extent, **case.options)
        if case.method == "atta":
            pixels = (images(SAMPLES) * 255).to(torch.uint8)
            constants["images"] = (pixels / 255).double()
            loop = resident_loop(step, case, draws, pixels)
        else:
            step.begin(images(2, dtype=torch.float64), SIZES[0])
            loop = own_loop(step, optimizer, case, draws)
        initial = second_network(method_state(step))
        history = list(loop)

    naive = case.definition(theirs, optimizer_for(theirs), draws, SHAPE, **extent, **constants)
    helper = naive.helper.state_dict() if initial else {}
    for tensor, value in zip(helper.values(), initial, strict=True):
        tensor.copy_(value)
    for number, (batch, loss, facts) in enumerate(history):
        vars(naive).update(facts)
        set_rate(naive.optimizer, case, number // len(SIZES))
        assert loss == pytest.approx(naive.train(*batch), rel=TOLERANCE, abs=TOLERANCE), f"batch {number}"

    assert draws.unused() == 0
    assert case.reaches <= naive.reached
    assert_same_state(ours.state_dict(), theirs.state_dict(), TOLERANCE)
    state, expected = method_state(step), naive.state()
    assert bool(state) == bool(expected or helper)
    assert_same_state({key: state[key] for key in expected}, expected, TOLERANCE)
    assert_same_state(dict(zip(helper, second_network(state), strict=True)), helper, TOLERANCE)
    assert (step.method.averaging != "none") == bool(naive.average)
    if naive.average:
        floats = {
            key: value for key, value in step.averaged_state_dict().items() if value.is_floating_point()
        }
        assert_same_state(floats, {key: naive.average.state[key] for key in floats}, TOLERANCE)
        assert int(step.average_updates) == naive.average.updates > 0


def test_every_method_has_a_case():
    assert {case.method for case in CASES.values()} == METHODS.keys()


@pytest.mark.parametrize(
    "name, adversarial, reference, is_open",
    [
        ("law", 40, 50, True),
        ("law", 42, 50, False),
        ("law", 0, 0, False),
        ("law-paper", 3, 4, True),
        ("law-paper", 4, 5, False),
    ],
)
def test_the_gate_opens_while_the_attack_is_strong(name, adversarial, reference, is_open):
    assert bool(create_method(name).gate(torch.tensor(adversarial), torch.tensor(reference))) is is_open


@pytest.mark.parametrize(
    "name, definition", [("lipschitz", law.released_lipschitz), ("lipschitz-paper", law.literal_lipschitz)]
)
def test_the_attack_climbs_the_lipschitz_ratios_denominator_too(name, definition):
    """The released form's part is too small to change a sign in the runs above."""
    z, h, z_ref, h_ref = torch.randn(4, 5, 4, dtype=torch.float64)
    point, x = images(10, dtype=torch.float64).chunk(2)
    point[0] = x[0]
    expected = torch.func.grad(lambda moved: definition(z, h, moved, z_ref, h_ref, x))(point)
    found = REGULARIZERS[name].image_slope(Output(z, h), Output(z_ref, h_ref), point, x)
    torch.testing.assert_close(found, expected, rtol=TOLERANCE, atol=0)
