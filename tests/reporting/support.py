import csv
import io

from markdown_it import MarkdownIt

import fastcore_at as fat
from fastcore_at.reporting.manifest import Cell, Manifest, Scoring, write_manifest

CLASS_NAMES = ["$\\x$ <b>", "$^_$ &lt;", "_a $\\y$", '"$\\z$"']
HOSTILE = [
    '</th><img src=x onerror="alert(1)">',
    "</title><script>alert(1)</script>",
    "=SUM(1,2)|*a* _b_ `c` [d](e) ~~f~~ &amp;",
    "_$\\frac{$ 5% #1 ^ \\input{x} {{7*7}}",
    "[1] (a) -- λ 字 é www.a.test",
]


def records(*folders, **matching):
    """The CSV's lines that have these values."""
    lines = csv.DictReader(io.StringIO(fat.report(folders, "csv")))
    return [line for line in lines if all(line[key] == value for key, value in matching.items())]


def robust(*folders, checkpoint="best"):
    return records(*folders, attack="pgd-10", checkpoint=checkpoint)


def parsed(markdown):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)


def tables(*folders):
    """The markdown's tables, as a renderer reads them: a dict by heading for each row."""
    found, row = [], None
    for token in parsed(fat.report(folders)):
        if token.type == "table_open":
            found.append([])
        elif token.type == "tr_open":
            found[-1].append(row := [])
        elif token.type == "tr_close":
            row = None
        elif token.type == "inline" and row is not None:
            row.append("".join(child.content for child in token.children))
    return [[dict(zip(head, row, strict=True)) for row in rows] for head, *rows in found]


def done(run):
    files = {path.name[:4]: f"evaluations/{path.name}" for path in run.path.glob("evaluations/*.json")}
    return Cell(run.config["seed"], run.path.name, "done", evaluations=files)


def write_sweep(folder, rows, **facts):
    folder.mkdir(exist_ok=True)
    write_manifest(folder, Manifest(Scoring(["clean", "pgd-10"], 24 / 255), rows, **facts))
