"""A step that is cut into graphs follows the device's counts, and each of its graphs is proved."""

import copy

import pytest
import torch

import fastcore_at as fat
from fastcore_at.engine import fusion
from fastcore_at.engine.loops import Loops
from fastcore_at.kernels.fallback import FastPathError
from fastcore_at.methods import Method, Outcome
from fastcore_at.models import build_model
from tests.support.tape import TapeGraphs
from tests.support.tiny import assert_same_state, batch, quick, sgd, tiny_resnet


def test_a_replay_takes_the_steps_that_its_own_counts_ask_for():
    loops, steps, visits = Loops(), torch.zeros(12, dtype=torch.int64), torch.zeros(12)

    def action():
        visits.zero_()
        loops.repeat(lambda n: visits[:n].add_(1), (steps > torch.arange(4)[:, None]).sum(1), 12, 1)
        visits.neg_()

    replay = loops.record(action, TapeGraphs())
    for wanted, taken in [
        ([4] * 3 + [2] * 4 + [1] * 5, [4, 2, 1]),
        ([0] * 12, [1, 1, 1]),
        ([3] * 12, [3, 3, 3]),
    ]:
        steps.copy_(torch.tensor(wanted))
        replay()
        assert torch.equal(-visits, torch.tensor(taken).float().repeat_interleave(4))


class Leaky(Method):
    """Its smallest body makes a tensor that the largest reads, so their order matters."""

    def loss(self, network, batch):
        total, made = torch.ones_like(batch.x[0, 0, 0, 0]), []

        def step(count):
            if count == 4:
                made.append(total + 1)
            total.add_(made[-1] if made else 1)

        network.repeat(step, torch.full_like(batch.y[:2], 8), 8)
        logits = network(batch.x).logits
        return Outcome(total * self.cross_entropy(logits, batch), logits)


def test_the_proof_covers_sizes_that_the_first_batches_do_not_need(graphs):
    model = tiny_resnet()
    with pytest.raises(FastPathError, match="a replay differs"):
        fat.make_step(model, sgd(model), Leaky)(*batch())


def test_the_pieces_of_a_fused_step_read_weights_folded_in_that_step(graphs):
    def trained(model, capture):
        torch.manual_seed(1)
        options = quick("las-awp") | {"strategy_every": 1, "steps_range": (1, 2)}
        with fusion.forced():
            step = fat.make_step(model, sgd(model), "las-awp", capture=capture, precision="fp32", **options)
            for _ in range(3):
                step(*batch())
        assert step.captured is capture
        return model.state_dict() | step.state_dict()

    model = tiny_resnet()
    eager = trained(copy.deepcopy(model), False)
    assert_same_state(trained(model, True), eager)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, options",
    [("las-awp", {"strategy_every": 3, "strategy_model": "resnet8"}), ("cat", {"first_lesson": 5})],
)
def test_cuda_pieces_equal_eager_steps_at_every_size(name, options):
    def trained(model, capture):
        torch.manual_seed(1)
        step = fat.make_step(model, sgd(model, lr=0.01), name, seed=0, capture=capture, **options)
        for _ in range(7):
            step(torch.rand(32, 3, 16, 16), torch.randint(10, (32,)))
        assert step.captured is capture
        return model.state_dict() | step.state_dict()

    model = build_model("resnet8", 10).cuda()
    eager = trained(copy.deepcopy(model), False)
    assert_same_state(trained(model, True), eager, 1e-5)
