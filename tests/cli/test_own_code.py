"""Models and losses as new users write them."""

from pathlib import Path

import pytest
import torch
from torch import nn

import fastcore_at as fat
from fastcore_at.compat import torchattacks
from fastcore_at.methods import METHODS, Attacked, find_method
from tests.support.tiny import assert_same_state, batch, gentle, quick, sgd, stripes, tiny_resnet

LOSSES = """
from torch.nn import functional as F
from fastcore_at.methods import Attacked, Outcome

class Typo(Attacked):
    def fit(self, network, batch, attack):
        return network(attack.piont)

class Unreduced(Attacked):
    def fit(self, network, batch, attack):
        logits = network(attack.point).logits
        return Outcome(F.cross_entropy(logits, batch.y, reduction="none"), logits)

class Detached(Attacked):
    beta = 6.0

    def fit(self, network, batch, attack):
        logits = network(attack.point).logits
        return Outcome(self.beta * F.cross_entropy(logits.detach(), batch.y), logits)

class Hiding(Attacked):
    step = 7
"""


class LeNet(nn.Module):
    """view() fails on a channels-last feature map."""

    def __init__(self, num_classes=4, flatten="view"):
        super().__init__()
        self.conv1, self.layer1, self.flatten = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), flatten
        self.head = nn.Linear(64, num_classes)

    def forward(self, x):
        x = self.layer1(self.conv1(x).relu()).relu()
        return self.head(getattr(x, self.flatten)(x.size(0), -1))


@pytest.mark.parametrize("method", METHODS)
def test_a_model_that_flattens_with_view_trains(method, tmp_path):
    options = {
        "epochs": 1,
        "batch_size": 24,
        "lr": 0.01,
        "progress": False,
        **gentle(method),
        **quick(method),
    }
    model = LeNet()
    before = model.head.weight.clone()
    run = fat.train(method, stripes(48), model=model, out=tmp_path, **options)
    assert len(run.history) == 1 and not torch.equal(model.head.weight, before)


def test_it_streams_and_is_scored_plotted_and_exported(run):
    model = f"--model {__name__}:LeNet"
    assert run(f"train --data set.npz {model} --epochs 1 --loader torch --out run")[0] == 0
    assert run(f"eval run {model} --attacks pgd-2,aa-quick --samples 4")[0] == 0
    assert run(f"export run model.pt2 {model}")[0] == 0


def test_it_scores_as_it_would_with_reshape():
    viewing, reshaping, (x, _) = LeNet().eval(), LeNet(flatten="reshape").eval(), batch(32)
    reshaping.load_state_dict(viewing.state_dict())
    x, y = x.contiguous(memory_format=torch.channels_last), reshaping(x).argmax(1)
    scores = [fat.evaluate(each, x, y, "fgsm,apgd-ce", eps=0.05).accuracy for each in (viewing, reshaping)]
    assert scores[0] == scores[1]
    assert torch.equal(*(torchattacks.FGSM(each)(x.contiguous(), y) for each in (viewing, reshaping)))


@pytest.mark.parametrize(
    "name, more, words",
    [
        ("Unreduced", "", "mean over the batch"),
        ("Detached", "", "does not depend on the weights"),
        ("Detached", "--set beta=2", "`beta: float = ...`"),
        ("Hiding", "", "hides the function step()"),
    ],
)
def test_a_slip_in_a_loss_is_named(name, more, words, run):
    Path("slips.py").write_text(LOSSES)
    message = run(f"train --method slips:{name} --data set.npz --model resnet8 --epochs 1 {more}")[0]
    assert message.startswith("error: ") and words in message


def test_a_bugs_traceback_starts_in_the_users_file(run):
    Path("bugs.py").write_text(LOSSES)
    lines = run("train --method bugs:Typo --data set.npz --model resnet8 --epochs 1")[0].splitlines()
    assert "bugs.py" in lines[1] and "piont" in lines[-1] and len(lines) <= 5


def test_an_attribute_that_nothing_reads_draws_a_warning(caplog):
    class Misspelt(Attacked):
        num_steps, weight_in_use, steps = 7, 2, 3

        def forward(self): ...

        def weight(self, batch):
            return sum(self.weight_in_use for _ in range(2))

    find_method(Misspelt)
    assert "sets num_steps, forward, which neither" in caplog.text


def test_what_is_no_module_is_refused_in_words(tmp_path):
    model, (x, y) = tiny_resnet(), batch()
    for call, words in (
        (lambda: fat.evaluate("runs/law", x, y), "fat.load"),
        (lambda: fat.make_step(sgd(model), model), "then its optimiser"),
        (lambda: fat.make_loss(tiny_resnet), "Call it"),
        (lambda: fat.train(data=stripes(), model=tiny_resnet, out=tmp_path), "Call it"),
    ):
        with pytest.raises(fat.InputError, match=words):
            call()


def test_the_final_weights_are_the_average_only_once_it_is_warm():
    model = tiny_resnet()
    step = fat.make_step(model, sgd(model), "fgsm", averaging="ema", ema_decay=0.5)
    for count in range(1, 11):
        step(*batch())
        assert_same_state(
            step.final_state_dict(), step.averaged_state_dict() if count == 10 else model.state_dict()
        )
