import os
from pathlib import Path

import pytest
import torch
import triton

from fastcore_at.kernels import fallback
from fastcore_at.kernels.fallback import FastPathError
from fastcore_at.kernels.network import choices, tuner
from fastcore_at.kernels.network.convolution import convolve, convolve_backward
from fastcore_at.kernels.network.normalize import normalize
from fastcore_at.kernels.network.statistics import measure


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCORE_AT_CACHE", str(tmp_path))
    monkeypatch.setattr(fallback, "abandoned", {})
    monkeypatch.setattr(fallback, "_warned", set())
    monkeypatch.setattr(tuner, "rejected", {})
    return tmp_path / "tuning"


def arguments(channels=8):
    ones = torch.ones(channels)
    return (
        torch.randn(4, 3, 3, channels),
        1,
        ones,
        ones,
        ones.clone(),
        ones.clone(),
        torch.tensor(0),
        0.1,
        1e-5,
    )


class Race:
    """Candidates for `measure` that take the given times."""

    def __init__(self, **times):
        self.timed, self._times, self.wrong = [], times, "wrong"
        self.candidates = {name: self._body(name) for name in times}

    def _body(self, name):
        def body(*args):
            self._last = name
            if name == "huge":
                raise triton.OutOfResources(300_000, 100_000, "shared memory")
            if name == "unbuilt":
                raise OSError(28, "No space left on device")
            return measure.reference(*args) * (1.01 if name == self.wrong else 1)

        return body

    def _timer(self, call, device):
        call()
        self.timed.append(self._last)
        return self._times[self._last]

    def winner(self, args=None):
        return tuner.choose(measure, self.candidates, args or arguments(), self._timer)


def test_the_fastest_wins_and_the_arguments_stay_as_they_were():
    args = arguments()
    assert Race(slow=2, fast=1, huge=0).winner(args) == "fast"
    assert args[6] == 0 and args[4].eq(1).all()


def test_a_wrong_candidate_never_wins_and_is_not_tried_again(caplog):
    race = Race(wrong=1, right=2)
    assert race.winner() == "right"
    race.wrong = ""
    assert race.winner(arguments(16)) == "right"
    assert race.timed == ["wrong", "right", "right"] and not fallback.abandoned
    assert caplog.text.count("rejected the wrong form of measure") == 1


def test_losing_every_tiling_abandons_the_fast_path(monkeypatch):
    with pytest.raises(FastPathError, match=r"Triton for measure.*errs by"):
        Race(wrong=1, cudnn=2).winner()
    monkeypatch.delenv("FASTCORE_AT_STRICT")
    assert Race(wrong=1, cudnn=2).winner() == "cudnn" and fallback.abandoned


def test_a_remembered_choice_that_errs_is_replaced():
    race = Race(first=2, second=1)
    assert race.winner() == "second"
    race.wrong = "second"
    assert race.winner() == "first"


@pytest.mark.parametrize("blank", [0, torch.inf])
def test_a_blank_gradient_does_not_pass_a_wrong_kernel(monkeypatch, blank):
    def wrong(gradient, weight, *rest):
        return convolve_backward.reference(gradient, weight.flip(1), *rest)

    monkeypatch.setattr("fastcore_at.kernels.operator.runs_triton", lambda device: True)
    monkeypatch.setattr(convolve_backward, "triton", wrong)
    monkeypatch.setattr(convolve_backward, "_trusted", {})
    operands = (torch.full((2, 4, 4, 8), float(blank)), torch.randn(8, 3, 3, 8), None, [1] * 7, 4, 4)
    with pytest.raises(FastPathError, match="errs by"):
        convolve_backward(*operands, *[None] * 6, torch.float32)


def test_a_choice_is_remembered_for_its_shape_and_software(monkeypatch):
    Race(first=2, second=1).winner()
    race = Race(first=1, second=2)
    assert (race.winner(), race.timed) == ("second", [])
    assert race.winner(arguments(16)) == "first"
    monkeypatch.setattr(choices, "_software", lambda: "another Triton")
    assert race.winner() == "first"


def test_a_choice_is_kept_apart_for_each_device_type_layout_and_alignment():
    x = torch.zeros(17)
    forms = (x[:16], x[1:], x[:16].half(), x[:16].view(4, 4), x[:16].view(4, 4).T, x[:16].to("meta"))
    names = {choices.entry_name("convolve", [form]) for form in forms}
    assert len(names) == len(forms) and choices.entry_name("convolve", [torch.ones(16)]) in names


@pytest.mark.parametrize("damage", [b"", b"sec", b"\xff\x00\xfe", b'{"second": 1}', b"second\0", 2**40])
def test_damaged_entries_are_tuned_again_and_mentioned_once(cache, damage, caplog):
    shapes = arguments(8), arguments(16)
    for args in shapes:
        Race(first=2, second=1).winner(args)
    for entry in cache.iterdir():
        # The number is the length of a sparse file, far larger than memory.
        os.truncate(entry, damage) if isinstance(damage, int) else entry.write_bytes(damage)
    assert [Race(first=1, second=2).winner(args) for args in shapes] == ["first"] * 2
    assert [entry.read_text() for entry in cache.iterdir()] == ["first"] * 2
    assert len(caplog.records) == 1 and "damaged" in caplog.text


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path)])
def test_an_entry_that_is_no_file_is_passed_over(cache, make):
    Race(first=2, second=1).winner()
    (entry,) = cache.iterdir()
    entry.unlink()
    make(entry)
    assert Race(first=1, second=2).winner() == "first"
    assert list(cache.iterdir()) == [entry]


@pytest.mark.parametrize("trouble", ["no folder", "full", "no home"])
def test_an_unwritable_cache_is_mentioned_once(cache, trouble, monkeypatch, caplog):
    def fill_up(path, text):
        path.touch()
        raise OSError(28, "No space left on device")

    if trouble == "no folder":
        cache.write_text("a file, where the folder should be")
    elif trouble == "full":
        monkeypatch.setattr(Path, "write_text", fill_up)
    else:
        monkeypatch.setenv("FASTCORE_AT_CACHE", "~no-such-user/cache")
    assert [Race(first=2, second=1).winner() for _ in range(2)] == ["second"] * 2
    assert len(caplog.records) == 1 and "cannot keep" in caplog.text
    assert not list(cache.parent.rglob("*.tmp"))


def test_a_process_that_finishes_second_takes_the_first_ones_choice(cache):
    race = Race(first=1, second=2)

    def timer(call, device):
        Race(first=2, second=1).winner()
        return race._timer(call, device)

    assert tuner.choose(measure, race.candidates, arguments(), timer) == "second"
    assert [entry.read_text() for entry in cache.iterdir()] == ["second"]


def test_a_win_over_a_rival_that_could_not_be_built_is_not_remembered(cache):
    assert Race(unbuilt=1, other=2).winner() == "other"
    assert not cache.exists()


def test_nothing_is_tuned_or_proved_inside_a_capture(monkeypatch, lenient, caplog):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(convolve, "_check", lambda *args: pytest.fail("it read results back"))
    x, weight = torch.ones(1, 2, 3, 8), torch.ones(8, 1, 1, 8)
    args = x, weight, None, [1, 1, 0, 0, 1, 1, 1], None, None, "", False, torch.float32
    assert not convolve._is_trusted(convolve.triton, torch.device("cuda"), args)
    assert "inside a capture" in caplog.text and convolve._key(args) not in convolve._trusted


def test_a_misspelt_preference_is_refused(monkeypatch):
    monkeypatch.setenv("FASTCORE_AT_CONVOLUTIONS", "cudn")
    x, weight = torch.ones(1, 2, 2, 8), torch.ones(8, 1, 1, 8)
    with pytest.raises(ValueError, match="descriptors, pointers or cudnn"):
        convolve.triton(x, weight, None, [1, 1, 0, 0, 1, 1, 1], None, None, "", False, torch.float32)


@pytest.mark.parametrize(("flipped", "passes"), [(2, True), (100, False)])
def test_the_proof_allows_a_gate_only_a_few_flipped_bits(flipped, passes):
    def body(*args):
        out, gate = normalize.reference(*args)
        gate.view(-1)[:flipped] ^= 1
        return out, gate

    args = (torch.randn(4, 8, 8, 64), None, None, None, "relu", True, torch.float32)
    if passes:
        normalize.prove(body, args)
    else:
        with pytest.raises(FastPathError, match="wrong bytes"):
            normalize.prove(body, args)


@pytest.mark.gpu
def test_the_timer_tells_small_kernels_apart():
    x = torch.zeros(2**24, device="cuda")
    short, long = (tuner.gpu_milliseconds(part.neg_, x.device) for part in (x[:1024], x))
    assert 0 < 3 * short < long
