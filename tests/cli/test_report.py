from pathlib import Path

import pytest


def test_a_run_is_printed_as_a_table_and_written_as_a_page(run):
    run("train --data set.npz --model resnet8 --epochs 1 --out runs/a")
    code, out, _ = run("report runs")
    assert code == 0 and out.startswith("Accuracy (%) on 9 images of set.npz, hold-out split")
    assert run("report runs --out paper/table.tex")[1] == "report in paper/table.tex\n"
    assert r"\toprule" in Path("paper/table.tex").read_text()
    assert run("report runs --format html --samples 0")[1] == "report in runs/report.html\n"
    assert Path("runs/report.html").read_text().lstrip().startswith("<!DOCTYPE html>")
    assert run("report runs --out set.npz/a.md")[0].startswith("error: Cannot write to set.npz")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere --format html", "nowhere does not exist"),
        ("set.npz", "set.npz is a file"),
        (".", "holds no run and no sweep"),
        (". --format latx", "Did you mean latex?"),
        (". --format csv --out a.html", "a name for html"),
        (". --format csv --out set.npz", "left alone"),
        (". --out table", "Give --format"),
        (". --out .", "is a folder"),
        (". --plots p --plot-format gif", "pdf, png, svg"),
        (". --checkpoint first", "best, last"),
        (". --samples -1", "samples must be at least 0"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(run, arguments, message):
    data = Path("set.npz").read_bytes()
    assert message in run(f"report {arguments}")[0]
    assert list(Path().iterdir()) == [Path("set.npz")] and Path("set.npz").read_bytes() == data
