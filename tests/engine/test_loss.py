"""make_loss under a user's own backward pass. Attacks are captured, so that anything stale shows."""

import copy
import dataclasses
import pickle

import pytest
import torch

import fastcore_at as fat
from fastcore_at.engine.fusion import forced
from fastcore_at.methods import METHODS
from tests.engine.fusion.support import Calls
from tests.engine.test_step import CHANGES, plain_step
from tests.support.tiny import assert_same_state, batch, gentle, quick, sgd, tiny_resnet

REFUSED = {"free", "awp", "trades-awp", "cat", "ohl", "advhp", *(n for n in METHODS if n.startswith("las-"))}


def descend(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("method", METHODS)
def test_a_method_trains_as_in_make_step_or_is_refused(method, graphs):
    options = {"seed": 3, "samples": 8, "epochs": 3, **quick(method), **gentle(method)}
    ours = tiny_resnet().double()
    if method in REFUSED:
        with pytest.raises(fat.InputError, match="Use make_step"):
            fat.make_loss(ours, method, **options)
        return
    theirs, optimizer = copy.deepcopy(ours), sgd(ours)
    loss_fn = fat.make_loss(ours, method, **options)
    step = fat.make_step(theirs, sgd(theirs), method, capture=False, **options)
    for turn in range(3):
        given = *batch(8, torch.float64), torch.randperm(8)
        torch.manual_seed(turn)
        descend(loss_fn(*given), optimizer)
        torch.manual_seed(turn)
        expected = step(*given)
        assert_same_state(loss_fn.metrics, {name: expected[name] for name in loss_fn.metrics}, 1e-9)
    assert_same_state(ours.state_dict(), theirs.state_dict(), 1e-9)
    assert loss_fn.captured or method not in ("law", "pgd", "trades", "fgsm-rs", "atta", "sdi")


@pytest.mark.parametrize("change", [name for name in CHANGES if name != "optimiser state"])
def test_nothing_goes_stale(change, graphs):
    ours = tiny_resnet().double()
    theirs = copy.deepcopy(ours)
    optimizers, loss_fn = (sgd(ours), sgd(theirs)), fat.make_loss(ours, "fgsm")
    for turn, (size, eps) in enumerate(((8, 0.03), (8, 0.03), (5, 0.03), (8, 0.01))):
        x, y = batch(size, torch.float64)
        loss_fn.method = dataclasses.replace(loss_fn.method, eps=eps)
        descend(loss_fn(x, y), optimizers[0])
        plain_step(theirs, optimizers[1], x, y, eps)
        for pair in zip((ours, theirs), optimizers, strict=True) if turn == 0 else ():
            torch.manual_seed(7)
            CHANGES[change](*pair)
    assert loss_fn.captured
    assert_same_state(ours.state_dict(), theirs.state_dict(), 1e-9)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_losses_wait_for_one_backward_pass_on_the_fused_kernels(device, request):
    if device == "cpu":
        request.getfixturevalue("graphs")
    ours = tiny_resnet().to(device, torch.float64)
    theirs, batches = copy.deepcopy(ours), [batch(size, torch.float64, device) for size in (6, 6, 3)]
    loss_fn, plain = (
        fat.make_loss(model, "trades", seed=1, steps=2, mix="mixup", fuse=fast, capture=fast)
        for model, fast in ((ours, True), (theirs, False))
    )
    with forced():
        losses = [loss_fn(*given) for given in batches[:1]]
        with Calls() as calls:
            losses.append(loss_fn(*batches[1]))
        sum([*losses, loss_fn(*batches[2])]).backward()
    for given in batches:
        plain(*given).backward()
    assert loss_fn.captured and calls.fused()
    assert_same_state(gradients(ours), gradients(theirs), 1e-9)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["law", "pgd"])
def test_it_learns_on_a_gpu(method):
    model = tiny_resnet().cuda()
    loss_fn, optimizer, given = fat.make_loss(model, method), sgd(model), batch(32, device="cuda")
    losses = []
    for _ in range(30):
        descend(loss := loss_fn(*given), optimizer)
        losses.append(loss.item())
    assert loss_fn.captured and losses[-1] < losses[0]


def test_it_is_saved_copied_and_moved_with_its_state(graphs):
    model, given = tiny_resnet(), (*batch(), torch.arange(8))
    loss_fn, fresh = (fat.make_loss(model, "atta", samples=8, precision="fp32") for _ in range(2))
    loss_fn(*given)
    fresh.load_state_dict(loss_fn.state_dict())
    saved, pickled = copy.deepcopy(model.state_dict()), pickle.loads(pickle.dumps(loss_fn))
    expected = loss_fn(*given)
    model.load_state_dict(saved)
    assert fresh(*given) == expected == pickled(*given)
    model.double()
    assert loss_fn(*given).dtype == torch.float64


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_validation_loop_gets_the_attacked_loss(mode, graphs):
    model, (x, y) = tiny_resnet().eval(), batch()
    loss_fn = fat.make_loss(model, "fgsm", precision="fp32")
    with mode():
        loss = loss_fn(x.clone(), y.clone())
    assert not loss.requires_grad and loss > torch.nn.functional.cross_entropy(model(x), y)
    loss_fn(x, y).backward()


def test_what_belongs_to_the_update_is_refused_or_said(caplog):
    for option in ({"clip_norm": 1}, {"precision": "fp16"}, {"averaging": "ema"}):
        with pytest.raises(fat.InputError, match="Use make_step"):
            fat.make_loss(tiny_resnet(), "pgd", **option)
    fat.make_loss(tiny_resnet(), "law", averaging="none")
    assert not caplog.text
    with pytest.raises(fat.InputError, match=r"\[0, 1\]"):
        fat.make_loss(tiny_resnet(), "law")(batch()[0] - 1, batch()[1])
    assert "averaging" in caplog.text
