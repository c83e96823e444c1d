"""AutoAugment: the reference against torchvision, and the Triton body against the reference."""

import collections

import pytest
import torch

from fastcore_at.kernels import autoaugment, gather_batch, launch, make_key
from fastcore_at.kernels.autoaugment import _apply_steps, _draw_steps, _operator, auto_augment
from fastcore_at.kernels.autoaugment_policy import CIFAR10, tabulate
from fastcore_at.kernels.philox import words_reference
from fastcore_at.kernels.rehearsal import Rehearsal
from tests.support.builds import ARCHITECTURES, check_build
from tests.support.tape import NoSyncs, Tape

CPU = torch.device("cpu")
OPERATIONS = sorted({(name, magnitude) for pair in CIFAR10 for name, _, magnitude in pair})
# torchvision truncates these in floating point, so whole results can fall a level short. The rest are exact.
WITHIN_ONE_LEVEL = {"AutoContrast", "Brightness", "Color", "Contrast", "Sharpness"}


@pytest.fixture
def oracle():
    return pytest.importorskip("torchvision.transforms.autoaugment")


def pictures(count, channels, height, width):
    """Noise, with another range of levels in each channel."""
    low, span = torch.rand(2, count, channels, 1, 1) * 0.5
    return ((low + (span + 0.1) * torch.rand(count, channels, height, width)).clamp(0, 1) * 255).byte()


def as_batch(levels):
    return (levels / 255).contiguous(memory_format=torch.channels_last)


def always(first, second):
    return (((first[0], 10, first[1]), (second[0], 10, second[1])),)


def applied(levels, name, magnitude, positive):
    tables = tabulate(always((name, magnitude), (name, magnitude)), *levels.shape[2:], CPU)
    return _apply_steps(levels.short(), tables.steps[0, 0, int(positive)].expand(len(levels), 4), tables)


def test_policy_is_the_published_one(oracle):
    published = oracle.AutoAugment(oracle.AutoAugmentPolicy.CIFAR10).policies
    assert [[(name, chance / 10, size) for name, chance, size in pair] for pair in CIFAR10] == [
        [(name, chance, size or 0) for name, chance, size in pair] for pair in published
    ]


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 37, 21), (3, 2, 5), (1, 1, 1)], ids=str)
def test_every_operation_matches_torchvision(oracle, shape):
    levels = pictures(5, *shape)
    levels[0], levels[1], levels[2] = 77, torch.randint(256, shape), torch.randint(2, shape) * 255
    space = oracle.AutoAugment()._augmentation_space(10, shape[1:])
    for name, magnitude in OPERATIONS:
        amounts, signed = space[name]
        for positive in (False, True):
            amount = float(amounts.flatten()[magnitude]) * (-1 if signed and not positive else 1)
            expected = oracle._apply_op(levels, name, amount, oracle.InterpolationMode.NEAREST, [128.0])
            error = (applied(levels, name, magnitude, positive) - expected).abs()
            assert error.max() <= (name in WITHIN_ONE_LEVEL), (name, amount)
            # Up to a fifth of the noise has whole results. Another rounding rule would move more.
            assert error[3:].sum() <= 0.25 * error[3:].numel() + 2, (name, amount)


def test_draws_have_the_frequencies_of_the_policy():
    count = 200_000
    # Magnitudes that name the sub-policy, so that a drawn step tells where it came from.
    named = tuple(tuple(("Color", chance, i + 1) for _, chance, _ in pair) for i, pair in enumerate(CIFAR10))
    first, second = _draw_steps(tabulate(named, 1, 1, CPU), make_key(5, 6), 7, count)
    found = collections.Counter(zip(first[:, 1].tolist(), second[:, 1].tolist(), strict=True))
    expected = collections.Counter()
    for pair in named:
        odds = [{0: 1 - chance / 10, tag: chance / 20, -tag: chance / 20} for _, chance, tag in pair]
        expected.update({(a, b): count / 25 * p * q for a, p in odds[0].items() for b, q in odds[1].items()})
    for outcome in {*found, *expected}:
        assert abs(found[outcome] - expected[outcome]) <= 4.5 * expected[outcome] ** 0.5, outcome


def test_each_sample_gets_its_own_two_operations_in_order():
    levels, key = pictures(200, 3, 19, 17), make_key(1, 2)
    found = auto_augment(as_batch(levels), key, 3)
    for image, result, words in zip(
        levels[:, None], found, words_reference(key, 3, 200).tolist(), strict=True
    ):
        for (name, chance, magnitude), word in zip(CIFAR10[words[0] * 25 >> 32], words[1:3], strict=True):
            if word / 2**32 < chance / 10:
                image = applied(image, name, magnitude, (word * 20 >> 32) % 2)
        assert torch.equal(result, image[0] / 255)


def test_hole_is_cut_last_and_as_gather_batch_cuts_it():
    x, key = as_batch(pictures(40, 3, 9, 11)), make_key(1, 2)
    kept = gather_batch(torch.ones(40, 9, 11, 3), torch.arange(40), key, 3, cutout=5)
    assert torch.equal(auto_augment(x, key, 3, cutout=5), auto_augment(x, key, 3) * kept)


def test_any_layout_and_values_between_levels_give_the_same_channels_last_batch():
    x, key = as_batch(pictures(20, 3, 9, 11)), make_key(1)
    expected = auto_augment(x, key)
    for other in (x.contiguous(), x.repeat(1, 1, 1, 2)[..., :11], x + (torch.rand_like(x) - 0.5) / 300):
        found = auto_augment(other, key)
        assert torch.equal(found, expected) and found.is_contiguous(memory_format=torch.channels_last)
    assert auto_augment(x[:0], key).shape == (0, 3, 9, 11)


def test_replay_draws_afresh_when_the_step_advances():
    x, key = as_batch(pictures(20, 3, 8, 8)), make_key(1)
    with Tape() as tape:
        replayed = auto_augment(x, key, cutout=2)
    before = replayed.clone()
    key[1] += 1
    tape.replay()
    assert torch.equal(replayed, auto_augment(x, key, cutout=2)) and not torch.equal(replayed, before)


@pytest.mark.parametrize("shape", [(2, 2, 4, 4), (2, 4, 4, 4), (3, 3, 4), (2, 3, 0, 4)], ids=str)
def test_other_shapes_are_refused(shape):
    with pytest.raises(ValueError, match="1 or 3 channels"):
        auto_augment(torch.zeros(shape))


def test_other_types_and_a_negative_hole_are_refused():
    with pytest.raises(ValueError, match="float32"):
        auto_augment(pictures(2, 3, 4, 4))
    with pytest.raises(ValueError, match="cutout"):
        auto_augment(torch.zeros(2, 3, 4, 4), cutout=-1)


@pytest.mark.triton
@pytest.mark.parametrize("shape", [(1, 3, 23, 29), (2, 1, 2, 5)], ids=str)
def test_kernel_equals_the_reference_for_every_operation_in_both_stages(shape, device, monkeypatch):
    strongest = list(dict(OPERATIONS).items())
    for step, pair in enumerate(zip(strongest, strongest[1:] + strongest[:1], strict=True)):
        monkeypatch.setattr(autoaugment, "CIFAR10", always(*pair))
        x = as_batch(pictures(*shape)) + torch.randn(shape) / 255
        args = (x.contiguous() if step % 2 else x).to(device), make_key(3, step, device), 1
        assert torch.equal(_operator.triton(*args), _operator.reference(*args)), pair


@pytest.mark.triton
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (4, 3, 7, 9), (12, 1, 35, 31)], ids=str)
def test_kernel_passes_its_proof_and_draws_as_the_reference(shape, device, monkeypatch):
    x, key = as_batch(pictures(*shape)).to(device), make_key(2**40 + 3, 7, device)
    x[0, 0, 0, 0], x[-1, 0, -1, -1] = torch.nan, torch.inf
    with launch.recording() as launches:
        found = auto_augment(x, key, 5, cutout=3)
    assert autoaugment._stage_kernel in [recorded.kernel for recorded in launches]
    monkeypatch.setattr("fastcore_at.kernels.operator.runs_triton", lambda device: False)
    torch.testing.assert_close(found, auto_augment(x, key, 5, cutout=3), rtol=0, atol=2e-7)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("side", [32, 64, 224])
def test_kernel_builds_without_spills_or_global_atomics(side, architecture):
    x = torch.empty(128, 3, side, side, device="meta", memory_format=torch.channels_last)
    with launch.recording() as launches, Rehearsal():
        _operator(x, make_key(0, device="meta"), 0)
    assert len(launches) == 2
    for recorded in launches:
        assert "tt.atomic" not in check_build(recorded, architecture).ttgir


def test_operator_passes_opcheck():
    results = torch.library.opcheck(
        _operator.overload,
        (as_batch(pictures(3, 3, 5, 4)), make_key(1), 2),
        test_utils=("test_schema", "test_faketensor"),
    )
    assert set(results.values()) == {"SUCCESS"}


def test_reference_stays_on_the_device_and_never_reads_back(monkeypatch):
    monkeypatch.setattr("fastcore_at.kernels.operator.Operator.accepts", lambda *args: False)
    x, key = torch.rand(4, 3, 8, 8, device="meta"), make_key(1, device="meta")
    tabulate(CIFAR10, 8, 8, x.device)
    with NoSyncs(), Tape() as tape, Rehearsal():
        auto_augment(x, key, cutout=4)
    assert {result.device for *_, result in tape.calls} == {x.device}
