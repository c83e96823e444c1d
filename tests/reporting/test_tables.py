import json
import shutil

import pytest

import fastcore_at as fat
from fastcore_at.reporting.manifest import Cell, Published, Row
from fastcore_at.training.assessment import assess
from fastcore_at.training.folder import write_history
from tests.reporting.support import done, records, robust, tables, write_sweep


def test_seeds_are_averaged_with_their_sample_deviation(forge, runs):
    for seed, score in enumerate((40, 42, 47)):
        forge(f"run{seed}", score, seed=seed, device=f"cuda:{seed}", rows={"seconds": 1.0 + seed})
    ((best, last),) = tables(runs)
    assert (best["Method"], best["Checkpoint"], best["n"], best["PGD-10"]) == (
        "law",
        "best",
        "3",
        "43.00 ± 3.61",
    )
    assert (last["Checkpoint"], last["PGD-10"], best["Time (s)"]) == ("last", "42.00 ± 3.61", "6.0 ± 3.0")
    assert "sample standard deviation" in fat.report(runs)


@pytest.mark.parametrize(
    ("change", "label"),
    [
        ({"regularizer_weight": 8.0}, "law, regularizer_weight=8"),
        ({"identity": {"model": "other code"}}, "law, model_digest=other co"),
        ({"identity": {"data": "other images"}, "data": "/far/theirs.npz"}, "law, theirs.npz"),
        ({"identity": {"data": "other images"}}, "law, set.npz, data_digest=other im"),
        ({"seed": 0}, "law (b)"),
    ],
)
def test_runs_that_differ_in_more_than_the_seed_are_not_averaged(forge, runs, change, label):
    forge("a", 40)
    forge("b", 50, **{"seed": 1} | change)
    first, second = robust(runs)
    assert (first["mean"], second["mean"], second["label"]) == ("40", "50", label)


def test_seeds_with_a_validation_set_are_averaged_though_each_shuffles_it(forge, runs):
    for seed in (0, 1):
        forge(f"run{seed}", 40, seed=seed, val_data="val.npz", identity={"val_data": f"order {seed}"})
    forge("other", 40, seed=2, val_data="other.npz", identity={"val_data": "order 2"})
    assert [line["seeds"] for line in robust(runs)] == ["2", "0 1"]


def test_a_run_that_is_named_twice_counts_once(forge, runs):
    run = forge("a", 40)
    assert [line["n"] for line in robust(runs, run, runs / ".." / "runs")] == ["1"]


@pytest.mark.parametrize(
    "other",
    [
        {"split": "validation"},
        {"eps": 0.5, "step_size": 0.125},
        {"norm": "l2"},
        {"samples": 5},
        {"data_digest": "x"},
    ],
)
def test_scores_under_other_conditions_get_their_own_table(forge, runs, other):
    forge("a", 40)
    forge("b", 50, seed=1, scored=other)
    first, second = sorted(tables(runs), key=lambda table: table[0]["PGD-10"])
    assert (first[0]["PGD-10"], second[0]["PGD-10"]) == ("40.00", "50.00")
    assert first[-1]["Remarks"] == "seed 1 scored under other conditions"


def test_each_seeds_own_hold_out_counts_as_one_split(forge, runs):
    for seed in (0, 1):
        facts = {"split": "hold-out", "data_digest": str(seed), "split_chose_checkpoint": True}
        forge(f"run{seed}", 40, seed=seed, scored=facts)
    ((best, _),) = tables(runs)
    assert (best["n"], best["Checkpoint"]) == ("2", "best†")


def test_another_step_size_gets_its_own_column(forge, runs):
    forge("a", 40)
    forge("b", 50, seed=1, scored={"step_size": 1 / 255})
    ((best, _),) = tables(runs)
    assert (best["PGD-10"], best["PGD-10 (step 1/255)"]) == ("40.00 (n=1)", "50.00 (n=1)")


def test_a_collapsed_seed_stands_apart_with_its_own_scores(forge, runs):
    forge("a", 40)
    forge("b", 42, seed=1)
    forge("c", 1, seed=2, collapse=2)
    assert [(row["n"], row["PGD-10"], row["Remarks"]) for row in tables(runs)[0]][1::2] == [
        ("2", "40.00 ± 1.41", "seeds 0, 1 only"),
        ("1", "0.00", "seed 2 collapsed"),
    ]
    for format in ("markdown", "latex", "csv"):
        assert "seed 2: catastrophic overfitting by epoch 2" in fat.report(runs, format)


@pytest.mark.parametrize("format", ["markdown", "latex", "csv", "html"])
def test_the_quick_suite_is_not_called_autoattack_and_warnings_show(forge, runs, format):
    stages = {"aa-quick": [{"restarts": 1}]}
    facts = {"accuracy": {"aa-quick": 30}, "titles": {"aa-quick": "APGD-CE + APGD-T"}, "stages": stages}
    run = forge("a", scored=facts | {"warnings": ["The gradients are zero."]})
    published = Published("A paper", eps=24 / 255, best={"aa": 49.36})
    write_sweep(runs, [Row("law", "law", published=published, cells=[done(run)])])
    text = fat.report(runs, format, samples=0)
    assert "APGD-CE + APGD-T" in text and "The gradients are zero." in text
    assert "AutoAttack" not in text and "49.36" not in text


def test_time_is_relative_to_fgsm_rs_on_the_same_hardware_only(forge, runs):
    def timed(seconds, hardware):
        return {"seconds": seconds, "hardware": hardware, "peak_memory": seconds * 2**29}

    forge("base", 40, method="fgsm-rs", rows=timed(2, "card A"))
    forge("same", 40, rows=timed(3, "card A"))
    forge("slower-card", 40, lr=0.5, rows=timed(3, "card B"))
    forge("unknown", 40, lr=0.6, rows=timed(3, None))
    for seed, card in enumerate(("card A", "card B")):
        forge(f"varied{seed}", 40, lr=0.7, seed=seed, rows=timed(3, card))
    keys = ("seconds", "time_over_fgsm_rs", "peak_memory_gib", "hardware")
    assert [tuple(line[key] for key in keys) for line in robust(runs)] == [
        ("6", "1", "1", "card A"),
        ("9", "1.5", "1.5", "card A"),
        ("9", "", "1.5", "card B"),
        ("9", "", "1.5", ""),
        ("", "", "", "mixed"),
    ]
    assert tables(runs)[0][4]["Hardware"] == "card B"


def test_a_run_from_before_a_setting_existed_joins_its_seeds(forge, runs):
    old = {"hardware": None, "peak_memory": None}
    forge("new", 40, rows=old)
    forge("old", 42, seed=1, lr_decay=None, tensorboard=None, perturb_from=None, rows=old)
    ((best, _),) = tables(runs)
    assert best["PGD-10"] == "41.00 ± 1.41" and "Memory (GiB)" not in best


def test_a_sweep_shows_every_cell_and_the_published_figures(forge, runs):
    half = forge("half", 10, seed=2)
    write_history(half, half.history[:1])
    cells = [done(forge("a", 40)), Cell(1, "b", "failed", "out of memory"), Cell(2, "half"), Cell(3, "d")]
    published = Published("A paper", eps=24 / 255, best={"pgd-10": 57.33}, spread={"pgd-10": 0.15}, time=1.4)
    rows = [
        Row("LAW", "law", published=published, guesses=["the rate"], cells=cells),
        Row("Short", "law", published=published, departures=["epochs"], cells=[done(forge("e", 30))]),
        Row("Other eps", "law", published=Published("B", best={"pgd-10": 1}), cells=[done(forge("f", 20))]),
        Row("Theirs", "theirs", missing="it needs extra data"),
    ]
    write_sweep(runs, rows, title="Table 4", notes=["A note."])
    (table,) = tables(runs)
    assert [
        (row["Method"], row["PGD-10"], row["Remarks"]) for row in table if row["Checkpoint"] != "last"
    ] == [
        ("LAW", "40.00", ""),
        ("", "(57.33 ± 0.15)", ""),
        ("", "", "seed 1 failed"),
        ("", "", "seed 2 unfinished"),
        ("", "", "seed 3 not started"),
        ("Short", "30.00", ""),
        ("Other eps", "20.00", ""),
        ("Theirs", "", "cannot be run"),
    ]
    assert (table[1]["Checkpoint"], table[1]["Time / FGSM-RS"]) == ("(publ.)", "(1.40)")
    text = fat.report(runs)
    said = (
        "Table 4",
        "A note.",
        "A paper",
        "out of memory",
        "1 of 3 epochs",
        "the rate",
        "in epochs",
        "extra data",
    )
    assert [words for words in said if words not in text] == []


def test_a_sweeps_cells_that_differ_are_split_and_only_its_own_scores_count(forge, runs):
    first = forge("a", 40)
    write_sweep(
        runs, [Row("LAW", "law", cells=[done(first), done(forge("b", 50, seed=1, precision="bf16"))])]
    )
    assess(first.path, "clean,fgsm")
    assert [line["label"] for line in robust(runs)] == ["LAW, precision=fp32", "LAW, precision=bf16"]
    assert not records(runs, attack="fgsm") and records(first, attack="fgsm")


@pytest.mark.parametrize("format", ["markdown", "latex", "csv", "html"])
def test_a_sweep_in_which_nothing_finished_still_has_a_report(runs, format):
    write_sweep(runs, [Row("LAW", "law", cells=[Cell(0, "a", "failed", "no such data"), Cell(1, "b")])])
    text = fat.report(runs, format)
    assert "no such data" in text and "not started" in text


@pytest.mark.parametrize("stale", [{"epoch": 0.5}, {"mean": [0.5]}, {"model": "preactresnet18"}])
def test_scores_of_other_weights_give_way_to_the_runs_own_validation(forge, runs, stale):
    run = forge("a", 12.5, scored=stale)
    (line,) = robust(runs)
    assert float(line["mean"]) == pytest.approx(run.best.validation["pgd-10"])
    assert (line["split"], line["scored_in_training"]) == ("hold-out", "True")


def test_of_repeated_evaluations_the_lowest_counts(forge, runs):
    path = next(forge("a", 40).path.glob("evaluations/best*"))
    for name, score in (("x", 39.0), ("y", 41.0)):
        result = json.loads(path.read_text()) | {"accuracy": {"pgd-10": score}, "date": name}
        path.with_stem(name).write_text(json.dumps(result))
    assert robust(runs)[0]["mean"] == "39"


def test_damaged_and_stripped_runs_do_not_stop_the_report(forge, runs):
    for path in forge("a", 40).path.glob("*.safetensors"):
        path.unlink()
    forge("b", 40, seed=1).metrics_path.write_text('{"epoch": 1, "tra')
    shutil.copy(runs / "b" / "config.toml", forge("c", 40, seed=2).path / "evaluations" / "junk.json")
    (table,) = tables(runs)
    assert [(row["PGD-10"], row["Remarks"]) for row in table] == [
        ("40.00", ""),
        ("39.00", ""),
        ("", "b unreadable"),
        ("", "c unreadable"),
    ]
    assert "junk.json is not the result of an evaluation" in fat.report(runs)


def test_a_label_leaves_to_the_caption_what_no_row_of_its_table_differs_in(forge, runs):
    forge("a", 40)
    other = {"identity": {"data": "other"}, "data": "/far/theirs.npz", "epochs": 2}
    forge("b", 50, scored={"data_digest": "other"}, **other)
    assert [line["label"] for line in robust(runs)] == ["law, set.npz", "law, theirs.npz"]
    assert "±" not in fat.report(runs)
