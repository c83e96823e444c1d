"""Slots, graphs and the search in 16 bits change how fast a verdict comes, never what it is."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import fastcore_at as fat
from fastcore_at.attacks import Threat
from fastcore_at.attacks.apgd import APGD
from fastcore_at.attacks.square import Square
from fastcore_at.engine.fusion import forced
from fastcore_at.engine.graphs import CudaGraphs
from fastcore_at.engine.network import ModelNetwork
from fastcore_at.evaluation import oracles, pool
from fastcore_at.evaluation.evaluator import Evaluator
from fastcore_at.evaluation.judge import Judge
from fastcore_at.evaluation.ledger import Ledger, Record
from fastcore_at.evaluation.protocol import read_protocol
from fastcore_at.evaluation.suites import plans_for
from fastcore_at.kernels import launch
from fastcore_at.kernels.rehearsal import Rehearsal
from fastcore_at.models.resnet import BasicBlock, ResNet
from tests.evaluation.support import LinearTask, Wrapped, assert_true_examples, self_labelled
from tests.support.tape import NoSyncs, tensors_in

ALL = "pgd-10,aa,fab-t,square"


def fusable():
    return ResNet(BasicBlock, 8, (8, 16), (1, 1), 4)


def assert_same_findings(first, second, tolerance=1e-9):
    assert first.stages == second.stages
    torch.testing.assert_close(first.correct, second.correct)
    torch.testing.assert_close(first.examples, second.examples, rtol=0, atol=tolerance)


def in_float64(task):
    """So that a batch's size, which changes the rounding, changes no decision."""
    task.model, task.x = task.model.double(), task.x.double()
    return task


@pytest.fixture
def gpu_rhythm(monkeypatch):
    rhythm = pool.rhythm
    monkeypatch.setattr(pool, "rhythm", lambda iterations, on_gpu: rhythm(iterations, True))


def run_ledger(model, x, y, names, **options):
    evaluator, ledger = Evaluator(Judge(model, x, y), read_protocol(options, x[0].numel())), Ledger(True)
    return evaluator.run(names.split(","), ledger, lambda _: None), ledger.records.values()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_findings_depend_on_the_seed_and_not_on_the_slots(norm, short_square):
    task = in_float64(LinearTask(4, norm, count=20))
    few, many, reseeded = (
        task.evaluate(ALL, batch_size=size, seed=seed, keep_examples=True)
        for size, seed in ((7, 0), (200, 0), (200, 1))
    )
    assert_same_findings(few, many)
    assert not torch.equal(many.examples["pgd-10"].images, reseeded.examples["pgd-10"].images)


def test_a_broken_sample_leaves_its_slot_to_another():
    task, sizes = LinearTask(), []
    task.model.register_forward_pre_hook(lambda _, args: sizes.extend([len(args[0])] * args[0].requires_grad))
    task.evaluate("pgd-50", batch_size=8)
    robust, broken = int(task.robust.sum()), int((task.clean & ~task.robust).sum())
    assert 51 * robust < sum(sizes) < 51 * robust + 10 * broken
    assert sum(size < 8 for size in sizes) <= 52


def test_the_hosts_work_grows_no_faster_than_the_samples(monkeypatch):
    looked_at, real = [], Record.is_open
    monkeypatch.setattr(Record, "is_open", lambda *given: looked_at.append(real(*given)) or looked_at[-1])
    work = []
    for count in (100, 400):
        looked_at.clear()
        LinearTask(count=count).evaluate("pgd-2", batch_size=8, restarts=2)
        work.append(sum(each.size for each in looked_at))
    assert 0 < work[1] < 6 * work[0]


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_replays_equal_the_uncaptured_attacks(norm, short_square, gpu_rhythm, request):
    task = in_float64(LinearTask(4, norm, count=40))
    expected = task.evaluate(ALL, batch_size=32, keep_examples=True)
    graphs = request.getfixturevalue("graphs")
    assert_same_findings(task.evaluate(ALL, batch_size=32, keep_examples=True), expected)
    # One for each of five attacks, and a smaller one for the tails of some.
    assert 5 < graphs.recorded <= 12


def test_fused_kernels_get_a_new_batch_size_only_for_a_long_tail(graphs):
    task = LinearTask()
    judge, threat = Judge(task.model, task.x, task.y), Threat(0.1)
    searcher = pool.Searcher(oracles.surrogate(judge, torch.float16, True), judge, 1024, True)
    assert searcher.size_for(APGD(threat), 3, 101, 0) == 1024
    assert [searcher.size_for(Square(threat), count, 5001, 0) for count in (513, 500, 100)] == [
        1024,
        512,
        128,
    ]
    assert searcher.size_for(Square(threat), 3, 900, 1024) == 1024


def test_the_fused_search_is_captured_and_its_graphs_follow_the_weights(graphs, gpu_rhythm):
    x, y = self_labelled(model := fusable(), 16)
    states = [copy.deepcopy(model.state_dict()) for _ in range(2)]
    states[1]["conv1.weight"] += 0.02 * torch.randn_like(states[1]["conv1.weight"])
    states[1]["bn1.running_mean"] += 0.03
    with forced():
        evaluator = Evaluator(Judge(model, x, y), read_protocol({"eps": 0.004, "batch_size": 8}, 192))
        assert evaluator.protocol.precision == "fp16"
        results = []
        for state in states:
            model.load_state_dict(state)
            results.append(evaluator.run(["fgsm"], Ledger(True), lambda _: None))
        # Stale weights would have sent the samples to the plain model, whose graph is another.
        assert graphs.recorded == 1
        model.conv1.weight.data = model.conv1.weight.detach().clone()
        assert_same_findings(evaluator.run(["fgsm"], Ledger(True), lambda _: None), results[1])
        assert graphs.recorded == 2
        fresh = fat.evaluate(model, x, y, "fgsm", eps=0.004, batch_size=8, keep_examples=True)
    assert_same_findings(results[1], fresh)
    assert not torch.equal(results[0].correct["fgsm"], results[1].correct["fgsm"])


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_an_iteration_stays_on_the_device_and_takes_few_sweeps(norm):
    x = torch.empty(32, 3, 32, 32, device="meta", memory_format=torch.channels_last)
    y, sweeps = torch.empty(32, dtype=torch.int64, device="meta"), []
    oracle = oracles.Narrow(ModelNetwork(fusable().to("meta").eval(), torch.float16), torch.float16)

    class Counting(Rehearsal):
        def stock(self, func, args, kwargs):
            result = func(*args, **kwargs)
            tensors = tensors_in((args, kwargs, result))
            assert all(tensor.is_meta for tensor in tensors), func
            if not func.is_view and "empty" not in str(func) and any(t.numel() >= x.numel() for t in tensors):
                sweeps.append(func)
            return result

    for plan in plans_for("aa", read_protocol({"norm": norm}, 3072), 4):
        slots = plan.attack.begin(x, y, y)
        # The first iteration brings its tables over.
        for mode in (Rehearsal, Counting):
            sweeps.clear()
            with (
                NoSyncs() if mode is Counting else nullcontext(),
                launch.recording() as launches,
                mode(),
                oracle.stretch(),
            ):
                plan.attack.advance(slots, oracle)
        assert launches and 0 < len(sweeps) <= (24 if (plan.name, norm) == ("square", "l2") else 16)


def test_a_model_that_cannot_be_traced_or_captured_is_still_attacked(graphs, lenient, caplog):
    task = LinearTask()
    branching = Wrapped(task.model, lambda model, x: model(x) if x.max() <= 1 else None)
    assert torch.equal(task.evaluate("pgd-20,cw-20", branching).correct["cw-20"], task.robust)
    assert caplog.text.count("reads a value back") == 1


def test_a_model_that_fails_in_16_bits_is_searched_in_fp32(lenient, caplog):
    task = LinearTask()
    picky = Wrapped(task.model, lambda model, x: x.new_zeros(len(x), 2).addmm_(model(x), torch.eye(2)))
    assert torch.equal(task.evaluate("pgd-20", picky, precision="fp16").correct["pgd-20"], task.robust)
    assert "Not using the faster view" in caplog.text


def misled(monkeypatch, change):
    """The search in 16 bits sees `change(logits)`."""
    network = oracles.Narrow.__init__

    def init(self, given, dtype):
        wrong = Wrapped(given._model, lambda model, x: change(model(x).float()))
        network(self, type(given)(wrong, torch.float32), dtype)

    monkeypatch.setattr(oracles.Narrow, "__init__", init)


@pytest.mark.parametrize("sign", [1, -1], ids=["near misses", "false successes"])
def test_the_plain_model_decides_where_the_search_is_a_little_off(sign, monkeypatch):
    task = LinearTask(count=4000)
    task.y, right = task.y * 0, task.y == 0
    offset = 0.012 * float(task.model(task.x).detach().diff().abs().median())
    misled(monkeypatch, lambda logits: logits + torch.tensor([sign * offset, 0]))
    result, (record,) = run_ledger(task.model, task.x, task.y, "pgd-20", eps=task.eps, precision="fp16")
    assert torch.equal(result.correct["pgd-20"][right], task.robust[right])
    assert_true_examples(task.model, task.x, task.y, result)
    assert not record.doubted.any()


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: -logits,
        lambda logits: logits * torch.nan,
        lambda logits: logits + 100 * (logits == logits.amax(1, keepdim=True)),
        lambda logits: logits.detach() + 1e-9 * (logits - logits.detach()),
        lambda logits: logits.detach() + 1e38 * (logits - logits.detach()),
    ],
    ids=["always wrong", "not finite", "too sure", "gradient underflows", "gradient overflows"],
)
def test_a_search_that_goes_wrong_is_redone_on_the_plain_model(change, monkeypatch):
    task = LinearTask()
    misled(monkeypatch, change)
    result, (record,) = run_ledger(task.model, task.x, task.y, "pgd-20", eps=task.eps, precision="fp16")
    assert torch.equal(result.correct["pgd-20"], task.robust)
    assert record.doubted[task.robust].all()
    assert not result.warnings


@pytest.mark.parametrize("scale", [1e-7, 1e5])
def test_fp16_does_not_flatter_a_model_outside_its_range(scale):
    task = LinearTask(scale=scale)
    assert torch.equal(task.evaluate("pgd-20", precision="fp16").correct["pgd-20"], task.robust)


@pytest.mark.gpu
@pytest.mark.parametrize("norm, eps", [("linf", 0.003), ("l2", 0.04)])
def test_on_a_gpu_replays_equal_the_uncaptured_attacks(norm, eps, short_square, monkeypatch):
    x, y = self_labelled(model := fusable(), 48, device="cuda")
    recorded, record = [], CudaGraphs.record
    monkeypatch.setattr(CudaGraphs, "record", lambda *args: recorded.append(0) or record(*args))
    options = {"eps": eps, "norm": norm, "batch_size": 64, "keep_examples": True}
    captured = fat.evaluate(model, x, y, ALL, **options)
    assert captured.protocol.precision == "fp16" and len(recorded) >= 5
    assert 0 < captured.accuracy["aa"] < 100
    assert_true_examples(model, x, y, captured)
    monkeypatch.setattr("fastcore_at.engine.capture.capture", lambda action, *_, **__: action)
    assert_same_findings(fat.evaluate(model, x, y, ALL, **options), captured, tolerance=1e-6)


@pytest.mark.parametrize("device, count", [("cpu", 16), pytest.param("cuda", 256, marks=pytest.mark.gpu)])
def test_the_fused_fp16_search_agrees_with_the_plain_one(device, count):
    x, y = self_labelled(model := fusable(), count, device=device)
    names = "pgd-5" if device == "cpu" else "pgd-10,apgd-ce,apgd-t,fab-t"
    with forced():
        fast, records = run_ledger(model, x, y, names, eps=0.003, batch_size=64)
    plain = fat.evaluate(model, x, y, names, eps=0.003, precision="fp32")
    assert fast.protocol.precision == "fp16" and not any(record.doubted.any() for record in records)
    for name, right in plain.correct.items():
        assert 0 < right.sum() < count
        assert (fast.correct[name] != right).sum() <= count // 50
    assert_true_examples(model, x, y, fast)


@pytest.mark.parametrize("precision, error", [("fp32", 1e-4), ("bf16", 0.02)])
def test_the_cpu_searches_on_folded_weights_that_follow_the_models(precision, error):
    x, y = self_labelled(model := fusable(), 8)
    evaluator = Evaluator(Judge(model, x, y), read_protocol({"eps": 0.002, "precision": precision}, 192))
    for _ in range(2):
        model.bn1.running_var *= 4
        evaluator.run(["pgd-1"], Ledger(), lambda _: None)
        ((fast, _),) = evaluator._searchers.values()
        logits = fast.oracle.logits(x)
        assert isinstance(fast.oracle, oracles.Folded) and (logits != logits.bfloat16()).any()
        assert (logits - model(x)).norm() < error * logits.norm()


@pytest.mark.parametrize("fast_bf16, expected", [(True, "bf16"), (False, "fp32")])
def test_the_cpu_searches_in_bf16_only_where_that_is_fast(fast_bf16, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: fast_bf16)
    x, y = self_labelled(model := fusable(), 2)
    assert fat.evaluate(model, x, y, "clean").protocol.precision == expected
    ends_otherwise = nn.Sequential(model, nn.Tanh())
    assert fat.evaluate(ends_otherwise, x, y, "clean").protocol.precision == "fp32"


def test_a_bf16_search_that_stops_just_short_is_redone(monkeypatch):
    """Its gradient is wrong in one pixel, so its witnesses are sound but not the worst."""
    task = LinearTask(count=4000)
    network = oracles.Narrow.__init__

    def blind(model, x):
        signs = torch.ones_like(x).flatten(1).index_fill(1, torch.tensor([0]), -1).view(x.shape)
        return model(x.detach() + signs * (x - x.detach()))

    def init(self, given, dtype):
        network(self, type(given)(Wrapped(given._model, blind), torch.float32), dtype)

    monkeypatch.setattr(oracles.Narrow, "__init__", init)
    found = {
        precision: run_ledger(task.model, task.x, task.y, "pgd-20", eps=task.eps, precision=precision)
        for precision in ("fp16", "bf16")
    }
    assert found["bf16"][0].accuracy["pgd-20"] < found["fp16"][0].accuracy["pgd-20"]
    (record,) = found["bf16"][1]
    assert 0 < record.doubted.mean() < 0.05


def test_a_model_with_no_fp32_head_is_searched_plain():
    model = nn.Sequential(nn.Conv2d(3, 8, 8), nn.Flatten())
    with forced():
        assert fat.evaluate(model, torch.rand(2, 3, 8, 8), [0, 1], "clean").protocol.precision == "fp32"
