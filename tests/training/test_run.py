import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import fastcore_at as fat
from fastcore_at.loaders import ImageSet, pack
from fastcore_at.loaders.feeds import open_feed
from fastcore_at.methods import Outcome
from fastcore_at.methods.free import Free
from fastcore_at.methods.random_starts import FgsmRs
from fastcore_at.models.checkpoint import read_tensors, write_tensors
from fastcore_at.training import validation
from fastcore_at.training.assessment import assess
from fastcore_at.training.loop import Diverged
from fastcore_at.training.splits import as_tensors
from tests.support.tiny import assert_same_state, gentle, quick, stripes, tiny_resnet


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("method", ["law", "law-paper", "fgsm-rs", "pgd"])
def test_it_learns_a_robust_model(method, device, train):
    run = train(
        method=method,
        model="tests.support.tiny:tiny_resnet",
        epochs=20,
        schedule="cyclic",
        lr=0.1,
        eps="2/255",
        device=device,
        **gentle(method),
    )
    x, y = as_tensors(stripes(80, seed=1))
    assert fat.evaluate(fat.load(run, model=tiny_resnet()), x, y).accuracy["pgd-10"] > 60


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("method", ["trades-awp", "las-at"])
def test_a_multi_step_method_ends_with_a_robust_model(method, device, train):
    settings = {"model": "tests.support.tiny:tiny_resnet", "epochs": 20, "schedule": "cyclic", "lr": 0.1}
    run = train(method=method, eps="2/255", device=device, **settings, **quick(method))
    model = fat.load(run.tensors_path("last"), model=tiny_resnet())
    assert fat.evaluate(model, *as_tensors(stripes(80, seed=1))).accuracy["pgd-10"] > 60


def test_your_own_module_and_dataset(train):
    model, generator = tiny_resnet().eval(), torch.get_rng_state()
    run = train(
        model=model,
        data=TensorDataset(*as_tensors(stripes())),
        mean=0.5,
        std=0.25,
        out=None,
        features="layer2",
    )
    assert run.path == Path("runs/law-in-memory-0")
    assert torch.equal(torch.get_rng_state(), generator)
    assert not model.training and all(parameter.is_contiguous() for parameter in model.parameters())
    assert_same_state(model.state_dict(), read_tensors(run.tensors_path("last"))[0])
    x = torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(fat.load(run, "last", model=tiny_resnet())(x), model((x - 0.5) / 0.25))
    with pytest.raises(fat.InputError, match="your own module"):
        fat.load(run)
    with pytest.raises(fat.InputError, match="does not fit"):
        fat.load(run, model="resnet8")


def test_a_checkpoint_imports_only_your_own_unchanged_code(train, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("my_model.py").write_text("from tests.support.tiny import tiny_resnet as make\n")
    run = train(model="my_model:make")
    assert not fat.load(run).training
    sys.modules.pop("my_model")
    Path("my_model.py").write_text("raise SystemExit('imported')\n")
    with pytest.raises(fat.InputError, match="--model my_model:make"):
        fat.load(run)
    tensors, facts = read_tensors(run.tensors_path("best"))
    write_tensors(run.tensors_path("best"), tensors, facts | {"model": "builtins:print"})
    with pytest.raises(fat.InputError, match="--model builtins:print"):
        fat.load(run)


def test_unreadable_checkpoints_are_named(train):
    run = train()
    best = run.tensors_path("best")
    write_tensors(Path("future"), {}, {"format_version": 2})
    Path("cut").write_bytes(best.read_bytes()[:-9])
    for source, cause in [
        ("future", "format version 2"),
        ("cut", "cut short"),
        ("run/resume.safetensors", "not a model"),
    ]:
        with pytest.raises(fat.InputError, match=cause):
            fat.load(source)


def scripted(monkeypatch, *scores):
    """Validation returns these (clean, fgsm, pgd-10) in turn."""
    remaining = iter(scores)
    names = "clean", "fgsm", "pgd-10", "pgd-5"
    monkeypatch.setattr(
        validation.Validator,
        "score",
        lambda *_: dict(zip(names, (*(row := next(remaining)), row[2]), strict=True)),
    )


def test_a_collapse_is_announced_and_the_best_checkpoint_stays(train, monkeypatch, capsys):
    scripted(monkeypatch, (60, 40, 35), (70, 48, 42), (85, 95, 3), (85, 95, 2), (85, 95, 1))
    run = train(method="fgsm-rs", epochs=4, validations=2)
    assert [row["collapsed"] for row in run.history] == [False, False, True, True]
    # The third epoch's quick look raised the alarm, and a full validation confirmed it.
    assert [(row["watch"]["single_step"], row["watch"]["pgd"]) for row in run.history] == [
        (40, 35),
        (48, 42),
        (95, 2),
        (95, 1),
    ]
    assert all(row["attack_success_rate"] == 100 - row["train"]["accuracy"] for row in run.history)
    assert "Catastrophic overfitting by epoch 3" in capsys.readouterr().err
    assert (run.best.epoch, run.last.epoch, run.last.validation["pgd-10"]) == (2, 4, 1)


@pytest.mark.parametrize("average, best", [((50, 0, 70), "average"), ((10, 0, 10), "live")])
@pytest.mark.parametrize("decay, last", [(0.999, "live"), (0.5, "average")])
def test_best_weighs_both_and_last_is_the_average_once_warm(average, best, decay, last, train, monkeypatch):
    scripted(monkeypatch, (60, 45, 40), average)
    run = train(averaging="se-ema", ema_decay=decay, validations=1, watch_samples=0)
    assert (run.best.weights, run.last.weights) == (best, last)
    resume = read_tensors(run.tensors_path("resume"))[0]
    for name, kind in (("best", best), ("last", last)):
        source = "engine.average." if kind == "average" else "model."
        assert torch.equal(fat.load(run, name).bn1.running_var, resume[f"{source}bn1.running_var"])


@dataclass(frozen=True, kw_only=True)
class Exploding(FgsmRs):
    def loss(self, network, batch):
        outcome = super().loss(network, batch)
        return Outcome(outcome.loss * torch.where(batch.noise.key[1] < 8, 1, torch.nan), outcome.logits)


def test_non_finite_weights_stop_the_run_and_replace_nothing(train):
    with pytest.raises(Diverged, match="non-finite"):
        train(method=Exploding, validations=2, save_every=0)
    for name in ("best", "last", "resume"):
        assert all(
            tensor.isfinite().all() for tensor in read_tensors(Path(f"run/{name}.safetensors"))[0].values()
        )


@dataclass(frozen=True, kw_only=True)
class NanLoss(FgsmRs):
    """Its gradients stay finite, so only the loss shows the fault."""

    bad_steps: tuple[int, ...] = (0, 99)

    def loss(self, network, batch):
        outcome, step = super().loss(network, batch), batch.noise.key[1]
        is_bad = (step >= self.bad_steps[0]) & (step < self.bad_steps[1])
        return Outcome(outcome.loss + torch.where(is_bad, torch.nan, 0), outcome.logits)


@pytest.mark.parametrize(
    "precision, bad_steps, words",
    [
        ("fp32", (0, 99), "from the first step on, so the rate is not"),
        ("fp16", (0, 99), "from the first step on, so the rate is not"),
        ("fp32", (8, 9), "loss became non-finite by step 12.*--lr"),
        ("fp16", (7, 99), "loss became non-finite by step 12.*--lr"),
    ],
)
def test_a_non_finite_loss_stops_the_run(precision, bad_steps, words, train):
    for _ in range(2):
        with pytest.raises(Diverged, match=words):
            train(method=NanLoss, bad_steps=bad_steps, precision=precision)


def test_a_few_overflows_do_not_stop_an_fp16_run(train, capsys):
    assert len(train(method=NanLoss, bad_steps=(0, 2), precision="fp16").history) == 2
    assert "overflowed fp16 in some steps of epoch 1" in capsys.readouterr().err


def test_the_banner_says_what_is_trained(train, capsys):
    data = replace(stripes(), class_names=("ant", "bee", "cat", "dog"))
    model = torch.nn.Sequential(tiny_resnet(7), torch.nn.Softmax(1))
    train(method="pgd", steps=2, data=data, model=model, epochs=1, val_samples=5)
    said = capsys.readouterr().err
    assert "2 attack steps of 2/255" in said and "ends in a softmax" in said
    assert "87 training images of 3x8x8, 4 classes (ant, bee, cat, dog), but the model has 7 outputs" in said
    assert "5 of the 9 hold-out images, validated once, at the end" in said
    assert train(data=data, model=tiny_resnet(), out="plain").best.class_names == list(data.class_names)
    said = capsys.readouterr().err
    assert "softmax" not in said and "outputs" not in said and "before the attack" in said


@pytest.mark.parametrize("threshold, times", [(1e-9, 1), (9, 0)])
def test_a_gate_that_stays_shut_is_announced_once(threshold, times, train, capsys):
    run = train(model=tiny_resnet(), gate_threshold=threshold, eps=1e-6)
    assert (run.history[-1]["average_updates"] == 0) == bool(times)
    assert capsys.readouterr().err.count("gate stayed shut") == times


def test_free_replays_each_batch_as_it_was_augmented(train, monkeypatch):
    seen, loss = [], Free.loss
    monkeypatch.setattr(
        Free, "loss", lambda self, network, batch: loss(self, network, seen.append(batch) or batch)
    )
    train(method="free", replays=3, epochs=1, mix="mixup")
    assert len(seen) == 3 * 6
    assert all(torch.equal(batch.x, seen[n - n % 3].x) for n, batch in enumerate(seen))
    assert sorted(torch.cat([batch.index for batch in seen[::3]]).tolist()) == list(range(87))


def test_skewed_classes_are_judged_by_balanced_accuracy(train):
    data = stripes(400)
    skewed = data.take(np.flatnonzero((data.labels == 0) | (np.arange(400) < 40)))
    assert train(data=skewed, epochs=1).best.validation["balanced"]
    assert not train(out="even", epochs=1).best.validation["balanced"]


def test_every_score_names_its_split(train, caplog):
    train_set, test_set = stripes(), stripes(24, seed=1)
    np.savez(
        "both.npz",
        x_train=train_set.images,
        y_train=train_set.labels,
        x_test=test_set.images,
        y_test=test_set.labels,
    )
    pack(test_set, Path("other.beton"))

    def scored(run, **options):
        report = assess(run, "clean", **options)
        return report["split"], report["samples"], report["split_chose_checkpoint"]

    alone = train()
    assert scored(alone) == ("hold-out", 9, True)
    assert scored(alone, checkpoint="last", samples=5) == ("hold-out", 5, False)
    assert scored(alone, data="other.beton") == ("given", 24, False)
    assert scored(alone, data="stripes.beton") == ("train", 96, False)
    assert "trained on" in caplog.text
    both = train(data="both.npz", out="both")
    assert (both.best.validation["split"], scored(both)) == ("hold-out", ("test", 24, False))
    assert scored(train(test_data="other.beton", out="tested")) == ("test", 24, False)
    assert scored(train(val_data="other.beton", out="validated")) == ("validation", 24, True)
    assert scored(train(data="both.npz", select_on="test", out="papers")) == ("test", 24, True)
    with pytest.raises(fat.InputError, match="training images themselves"):
        train(val_data="stripes.beton", out="leaky")


def test_the_hold_out_is_never_trained_on(train, monkeypatch):
    seen = {}
    monkeypatch.setattr(validation, "for_scoring", lambda data: as_tensors(seen.setdefault("held", data)))
    monkeypatch.setattr(
        "fastcore_at.training.assembly.open_feed",
        lambda name, data, *rest, **more: open_feed(name, seen.setdefault("train", data), *rest, **more),
    )
    train(val_samples=9)
    held, trained = ({image.tobytes() for image in seen[key].load().images} for key in ("held", "train"))
    assert (len(held), len(trained), len(held & trained)) == (9, 87, 0)


@pytest.mark.parametrize("shape, dtype", [((9, 13, 1), np.uint8), ((6, 6, 5), np.float32)])
def test_any_shape_and_type_of_image(shape, dtype, train):
    images = np.random.default_rng(0).random((40, *shape)) * (255 if dtype == np.uint8 else 1)
    run = train(data=ImageSet(images.astype(dtype), np.arange(40) % 2), norm="l2", epochs=1)
    assert fat.load(run)(torch.rand(3, shape[2], *shape[:2])).shape == (3, 2)
    assert json.loads(run.metrics_path.read_text())["format_version"] == run.config["format_version"] == 1


def test_the_example_method_learns_and_the_docs_show_it_as_it_is(train, graphs):
    run = train(method="examples.my_method:Remembered", data="digits", epochs=2, batch_size=64, tie_weight=2)
    assert run.best.validation["clean"] > 80 and run.history[-1]["train"]["tie"] > 0
    root = Path(__file__).parents[2]
    code = (root / "examples" / "my_method.py").read_text().partition("class ")[2]
    assert code in (root / "docs" / "own-methods.md").read_text()
