"""The second stream's ordering, on stand-in streams that run their work as late as they may."""

import contextlib
import copy
import weakref

import pytest
import torch

from fastcore_at.engine.fusion import accelerate, backward, forced, overlap
from fastcore_at.engine.network import ModelNetwork
from fastcore_at.models import build_model
from tests.engine.fusion.support import assert_same, images, one_pass, unsettled


class LateStream:
    """Is both streams. Queued work gives NaN, until the main stream waits for an event that follows it."""

    def __init__(self, compute):
        self._compute, self.queue, self.done, self.forked, self.longest = compute, [], 0, False, 0

    def wait_stream(self, other):
        self.forked = True

    def enqueue(self, *inputs, **options):
        assert self.forked, "the second stream did not wait for its inputs"
        result, self.forked = self._compute(*inputs, **options), False
        self.queue.append((result.data, result.clone(), [weakref.ref(tensor) for tensor in inputs]))
        self.longest = max(self.longest, len(self.queue) - self.done)
        return result.fill_(torch.nan)

    def record_event(self):
        return len(self.queue)

    def wait_event(self, event):
        for result, value, inputs in self.queue[self.done : event]:
            assert all(tensor() is not None for tensor in inputs), "an input was freed while in use"
            result.copy_(value)
        self.done = max(self.done, event)


@pytest.fixture
def stream(monkeypatch):
    stream = LateStream(backward.weight_gradient)
    monkeypatch.setattr(backward, "weight_gradient", stream.enqueue)
    monkeypatch.setattr(overlap, "_has_streams", lambda device: True)
    monkeypatch.setattr(overlap, "_second_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    return stream


def test_weight_gradients_are_read_only_after_the_join(stream):
    model, x = unsettled(build_model("resnet8", 5)), images()
    expected = one_pass(copy.deepcopy(model), x)
    with forced():
        assert_same(one_pass(accelerate(model), x), expected)
    assert (len(stream.queue), stream.done, stream.longest) == (9, 9, 2)


def test_a_failed_backward_pass_is_joined_and_leaves_nothing_behind(stream, monkeypatch):
    model, x = unsettled(build_model("resnet8", 5)).eval(), images()
    network, parameters = ModelNetwork(model, torch.float64), list(model.parameters())

    def fail():
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(backward, "convolve_backward", lambda *args: 1 / 0)
            torch.autograd.grad(network(x).logits.sum(), parameters)

    with forced(), network.step():
        fail()
        gradients = torch.autograd.grad(network(x).logits.sum(), parameters)
        fail()
        assert stream.done < len(stream.queue)
    assert stream.done == len(stream.queue)
    assert_same(gradients, torch.autograd.grad(model(x).sum(), parameters))
