import shutil
import subprocess

import pytest

import fastcore_at as fat
from fastcore_at.reporting import escapes
from fastcore_at.reporting.manifest import Cell, Row
from tests.reporting.support import HOSTILE, parsed, records, tables, write_sweep

TEXTS = [*HOSTILE, "- item", "1. item", "# title", "---", "+1", "@a", "* a"]


@pytest.fixture
def sweep(runs):
    rows = [Row(text, text, guesses=[text], cells=[Cell(0, "a", "failed", text)]) for text in TEXTS]
    write_sweep(runs, rows, title=HOSTILE[2], notes=TEXTS)
    return runs


def test_markdown_renders_users_text_as_it_was_typed(sweep):
    assert [row["Method"] for row in tables(sweep)[0]] == TEXTS
    tokens = parsed(fat.report(sweep))
    assert {child.type for token in tokens for child in token.children or ()} == {"text"}
    paragraphs = [token for token in tokens if token.type == "inline" and token.level == 1]
    texts = ["".join(child.content for child in token.children) for token in paragraphs]
    assert texts == [HOSTILE[2], "No run has scores yet.", *TEXTS]


def test_no_csv_cell_is_a_formula(sweep):
    lines = records(sweep)
    assert not any(value.startswith(("=", "+", "-", "@")) for line in lines for value in line.values())
    assert [line["label"].removeprefix("'") for line in lines] == TEXTS
    assert escapes.spreadsheet("\t\r =1") == "'=1"


def test_control_characters_never_reach_the_output():
    assert escapes.plain("a\nb\x1b[2J\u202e\udc80c") == "a b [2J  c"


def test_latex_has_no_command_of_the_users(sweep):
    text = fat.report(sweep, "latex")
    assert r"\_\$\textbackslash{}frac\{\$ 5\% \#1 \textasciicircum{} \textbackslash{}input\{x\}" in text
    assert r"\input" not in text and "\n[" not in text and "\n*" not in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(sweep, forge, tmp_path):
    run = forge("../plain", 40, scored={"split_chose_checkpoint": True})
    fat.report([sweep, run, forge("../second", 41, seed=1)], out=tmp_path / "table.tex")
    document = (
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{table}\end{document}"
    )
    (tmp_path / "paper.tex").write_text(document)
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace", timeout=60
    )
    assert result.returncode == 0, result.stdout
