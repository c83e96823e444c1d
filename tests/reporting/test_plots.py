import shutil
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import fastcore_at as fat
from fastcore_at.attacks import Threat
from fastcore_at.evaluation.probes import probe
from fastcore_at.reporting.plots import group_plots, overview_plots, styled
from fastcore_at.reporting.plots.images import examples
from fastcore_at.reporting.records import Probe, Trial
from fastcore_at.training import probing
from fastcore_at.training.folder import write_history
from fastcore_at.training.gathering import gather


def drawn(folder):
    """The axes of each plot, by its title."""
    groups = gather([folder]).groups
    with styled():
        plots = [*overview_plots(groups), *group_plots(groups[0])]
    return {plot.title: plot.figure.axes for plot in plots}


def points(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


def test_curves_show_the_log_and_mark_the_collapse(forge, runs):
    history = forge("a", 40, collapse=2, rows={"seconds": 2.0}).history
    forge("b", 50, method="fgsm-rs", rows={"seconds": 1.0})
    plots = drawn(runs)
    success, gate, collapse = points(plots["Training"][2])
    assert success == [[row["epoch"], row["attack_success_rate"]] for row in history]
    assert gate == [[row["epoch"], 100 * row["train"]["gate"]] for row in history]
    assert [x for x, _ in collapse] == [2, 2]
    curve, cross, _ = points(plots["Robustness curves"][1])
    assert curve == [[2 * row["epoch"], row["validation"]["live"]["pgd-10"]] for row in history]
    assert cross == [curve[1]]
    assert points(plots["Accuracy against time"][1]) == [[[6, 40]], [[3, 50]]]


def test_times_on_different_hardware_share_no_axis(forge, runs):
    forge("a", 40, rows={"hardware": "card A"})
    forge("b", 50, method="fgsm-rs", rows={"hardware": "card B"})
    plots = drawn(runs)
    assert "Accuracy against time" not in plots and len(plots["Robustness curves"]) == 1


def test_the_strategies_of_a_las_run_are_drawn(trained, runs):
    options = {"model": "resnet8", "strategy_model": "resnet8", "steps_range": (1, 2), "robust_weight": 0}
    run = fat.train("las-at", trained.config["data"], epochs=2, out=runs / "las", progress=False, **options)
    heads = [row["method"]["strategy"]["eps"] for row in run.history]
    histogram, entropy, fixed = drawn(runs)["Strategies"][:9:3]
    shares = [100 * count / sum(heads[1]["counts"]) for count in heads[1]["counts"]]
    assert histogram.images[0].get_array()[:, 1].tolist() == pytest.approx(shares)
    assert histogram.images[0].get_extent()[2:] == pytest.approx([2.5, 15.5])
    assert list(entropy.lines[0].get_ydata()) == [head["entropy"] for head in heads]
    assert list(fixed.lines[2].get_ydata()) == [255 * head["expected"][1] for head in heads]


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.1)])
def test_a_probe_of_a_linear_model_finds_the_exact_answers(norm, eps):
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(16, 2)), 0.3 + 0.4 * torch.rand(40, 1, 4, 4)
    with torch.no_grad():
        model[1].bias -= model(x).mean(0)
        logits, slope = model(x), model[1].weight[0] - model[1].weight[1]
    y, lead = logits.argmax(1), (logits[:, 0] - logits[:, 1]).abs()
    reach = float(slope.norm(1 if norm == "linf" else 2))
    found, arrays = probe(model, x, y, Threat(eps, norm))

    curves = found["curves"]
    exact = [100 * float((lead > radius * reach).float().mean()) for radius, _ in curves["eps"]]
    assert [accuracy for _, accuracy in curves["eps"]] == pytest.approx(exact, abs=2.6)
    assert exact[0] == 100 > exact[3] > exact[-1]
    for name in ("steps", "step_size"):
        assert curves[name][0][1] > curves[name][-1][1] == pytest.approx(exact[3], abs=2.6)

    assert arrays["loss"][10, 10] == pytest.approx(float(cross_entropy(logits[:1], y[:1])), abs=1e-5)
    assert arrays["margin"][10].tolist() == pytest.approx(
        (lead[0] - arrays["offsets"] * reach).tolist(), abs=1e-5
    )
    assert model(arrays["clean"]).argmax(1).equal(arrays["labels"])
    assert model(arrays["attacked"]).argmax(1).equal(arrays["guesses"])
    assert arrays["guesses"].equal(1 - arrays["labels"])


def test_probes_are_reused_until_the_weights_change_and_outlive_the_data(forge, trained, runs, tmp_path):
    data = shutil.copy(trained.config["data"], tmp_path / "copy.npz")
    run = forge("a", data=str(data))

    def probed():
        probing.add_probes(study := gather([runs]), "best", 8, "cpu")
        return study.groups[0].trials[0].probe

    first = probed()
    data.unlink()
    assert first.conditions.samples == 8 and probed().curves == first.curves
    shutil.copy(run.tensors_path("last"), run.tensors_path("best"))
    with run.tensors_path("best").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\1\1\1\1")
    page = fat.report(runs, "html", samples=8)
    assert "<h3>Training</h3>" in page and "Loss surface" not in page
    assert "are left out" in page and "copy.npz" in page


@pytest.mark.parametrize(("format", "start"), [("pdf", b"%PDF"), ("png", b"\x89PNG")])
def test_plots_are_saved_whatever_the_names_and_the_users_style(forge, runs, tmp_path, format, start):
    forge("a", method="../$\\no$")
    with matplotlib.rc_context({"text.usetex": True}):
        fat.report(runs, plots=tmp_path / "plots", plot_format=format, samples=0)
    files = sorted((tmp_path / "plots").glob(f"*.{format}"))
    assert [path.stem for path in files] == ["no-training", "robustness-curves"]
    assert all(path.read_bytes().startswith(start) for path in files)
    assert f"robustness-curves.{format}: Robustness" in (tmp_path / "plots" / "plot-captions.txt").read_text()


def test_a_run_that_validated_once_is_drawn_from_its_watch(forge, runs):
    run = forge("a", 40)
    early = [{key: row[key] for key in row if key != "validation"} for row in run.history[:-1]]
    write_history(run, early + run.history[-1:])
    (curve,) = points(drawn(runs)["Robustness curves"][0])
    assert curve == [[row["epoch"], row["watch"]["pgd"]] for row in run.history] and len(curve) == 3


def test_two_examples_get_two_columns():
    images = np.zeros((2, 3, 8, 8))
    arrays = {"clean": images, "attacked": images + 0.1, "labels": [0, 1], "guesses": [1, 0]}
    (plot,) = examples(Trial(Path(), 0, "finished"), Probe(None, "best", {}, [], [], arrays))
    assert len(plot.figure.axes) == 6 and 0.2 < plot.share < 0.3
