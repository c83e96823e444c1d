"""Loaders, extra data, phases and large sets in a run, and folders older than a setting."""

import dataclasses
import re

import pytest
import torch
from PIL import Image

import fastcore_at as fat
from fastcore_at.engine.engine import Engine
from fastcore_at.models.checkpoint import read_tensors, write_tensors
from fastcore_at.training import images, settings
from fastcore_at.training.assessment import assess
from fastcore_at.training.loop import Loop
from tests.support.runs import assert_same_run
from tests.support.tiny import stripes

SMALL = {"model": "tests.support.tiny:tiny_resnet", "method": "fgsm-rs", "precision": "fp32"}
PHASES = {"epochs": 4, "phase_ends": (0.25, 0.5), "phase_sizes": (0.5, 0.75), "phase_batches": (2.5, 1.5)}


class Crash(BaseException):
    pass


def crash(train, step, **given):
    def save(loop):
        if loop._engine.steps == step:
            loop._save()
            raise Crash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Loop, "_save_if_due", save)
        train(**given)


@pytest.fixture
def batches(monkeypatch):
    """Each step's batch and learning rate."""
    seen, compute = [], Engine._compute

    def noted(engine, batch, reduction):
        seen.append((batch, int(batch.clock.epoch), float(engine.network.rate())))
        return compute(engine, batch, reduction)

    monkeypatch.setattr(Engine, "_compute", noted)
    return seen


def test_the_loader_may_change_at_a_resume(train, capsys):
    crash(train, 8, **SMALL)
    resumed = train(loader="torch", **SMALL)
    assert re.findall(r"loader (\w+)", capsys.readouterr().err) == ["resident", "torch"]
    assert_same_run(resumed, train(out="unbroken", **SMALL))


@pytest.mark.parametrize("more", [{}, {"resized_crop": 0.3, "loader": "torch"}])
def test_phases_change_the_sizes_follow_one_schedule_and_resume(more, train, batches):
    given = SMALL | PHASES | more | {"schedule": "piecewise", "knots": (0, 1), "levels": (1, 0), "lr": 0.1}
    unbroken = train(out="unbroken", milestones=(), **given)
    firsts = {epoch: (len(b.x), b.x.shape[-1], round(rate, 6)) for b, epoch, rate in reversed(batches)}
    assert firsts == {0: (40, 4, 0.1), 1: (24, 6, 0.075), 2: (16, 8, 0.05), 3: (16, 8, 0.025)}
    assert [row["step"] for row in unbroken.history] == [2, 6, 12, 18]
    for step in (2, 3, 9):
        crash(train, step, milestones=(), **given)
    assert_same_run(train(milestones=(), **given), unbroken)


def test_extra_data_takes_its_share_and_counts_as_a_setting(train, batches):
    given = SMALL | {"method": "pgi", "extra_share": 0.25}
    train(extra_data=stripes(30, seed=1), **given)
    assert {float((batch.index >= 87).float().mean()) for batch, *_ in batches if len(batch.x) == 16} == {
        0.25
    }
    with pytest.raises(fat.InputError, match="the content of extra_data"):
        train(extra_data=stripes(30, seed=2), **given)


@pytest.mark.parametrize(
    "given, cause",
    [
        ({"extra_share": 0.5}, "go together"),
        ({"phase_ends": (0.5,)}, "as many phase_sizes"),
        ({"method": "pgi", **PHASES}, "cannot train in phases"),
        ({"loader": "resident", "resized_crop": 0.5}, "no resized crops"),
    ],
)
def test_what_cannot_be_fed_is_refused_before_the_folder_is_made(given, cause, train, workdir):
    with pytest.raises(fat.InputError, match=cause):
        train(**SMALL | given)
    assert not (workdir / "run").exists()


def test_a_folder_whose_image_breaks_in_mid_run_trains_on_and_names_it(train, workdir, monkeypatch):
    data, begin = stripes(40), Loop._train_epoch
    for number, (image, label) in enumerate(zip(data.images, data.labels, strict=True)):
        # The validation folder lacks a class, so its labels are renumbered.
        folder = workdir / ("val" if number > 31 and label else "train") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")

    def breaking(loop, epoch):
        (workdir / "train/1/5.png").write_bytes(b"broken")
        begin(loop, epoch)

    monkeypatch.setattr(Loop, "_train_epoch", breaking)
    # As for a set that is too large to keep from its first reading.
    monkeypatch.setattr("fastcore_at.loaders.folders.scan.KEPT_BYTES", 0)
    run = train(data="train", val_data="val", loader="torch", batch_size=17, **SMALL)
    (cause,) = run.history[-1]["replaced_images"]
    assert "5.png" in cause
    assert assess(run, "clean", model=SMALL["model"], loader="resident")["split"] == "validation"


def test_norms_can_be_spared_weight_decay(train):
    given = SMALL | {"weight_decay": 30, "lr": 0.002, "schedule": "cosine", "decay_norms": False}
    crash(train, 3, **given)
    weights = read_tensors((run := train(**given)).tensors_path("last"))[0]
    assert weights["bn1.weight"].min() > 0.9 and weights["linear.weight"].abs().max() < 0.1
    assert_same_run(run, train(out="unbroken", **given))


def test_images_decoded_on_demand_get_the_same_scores(train, monkeypatch):
    def scored(out):
        run = train(out=out, **SMALL)
        return run, assess(run, "clean,pgd-2", model=SMALL["model"], save_examples=run.path / "x.safetensors")

    held, expected = scored("held")
    monkeypatch.setattr(images, "_MOST_FLOAT_BYTES", 0)
    monkeypatch.setattr(images, "is_small", lambda size: False)
    lazy, found = scored("lazy")
    assert_same_run(lazy, held)
    assert found["accuracy"] == expected["accuracy"]
    torch.testing.assert_close(*(read_tensors(run.path / "x.safetensors")[0] for run in (lazy, held)))


def test_a_run_resumes_after_settings_have_been_added(train, monkeypatch, workdir):
    crash(train, 8, **SMALL)
    tensors, facts = read_tensors(path := workdir / "run" / "resume.safetensors")
    del facts["total_steps"]
    write_tensors(path, tensors | {"feed.cursor": torch.tensor(32)}, facts)
    config = workdir / "run" / "config.toml"
    added = "phase_|extra_|loader|resized_crop|decay_norms|init_scale"
    config.write_text(re.sub(rf"(?m)^({added}).*\n", "", config.read_text()))

    # And one that nobody has thought of yet.
    later = dataclasses.make_dataclass(
        "Later", [("novelty", tuple[int, ...], (1, 2))], bases=(settings.Settings,), frozen=True, kw_only=True
    )
    monkeypatch.setattr(settings, "Settings", later)
    with pytest.raises(fat.InputError, match=r"novelty \(\[1, 2\] there, \[3\] now\)"):
        train(novelty=3, **SMALL)
    with pytest.raises(fat.InputError, match=r"decay_norms \(True there, False now\)"):
        train(decay_norms=False, **SMALL)
    assert_same_run(train(**SMALL), train(out="unbroken", **SMALL))
