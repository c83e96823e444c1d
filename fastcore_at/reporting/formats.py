"""A study as markdown, LaTeX or CSV."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from fastcore_at.reporting import escapes
from fastcore_at.reporting.records import Attack, Conditions, Study
from fastcore_at.reporting.summary import Line, summarize
from fastcore_at.reporting.table import GIB, Table, collapse_text, lay_out


def tables_of(study: Study) -> list[Table]:
    return [lay_out(summary) for summary in summarize(study.groups)]


def as_markdown(study: Study) -> str:
    blocks = [f"# {escapes.markdown(study.title)}"] if study.title else []
    for table in tables_of(study):
        notes = "\n".join(f"- {escapes.markdown(note.text)}" for note in table.notes)
        blocks += [escapes.markdown(table.caption), _pipes(table), notes]
    blocks += map(escapes.markdown, study.notes)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _pipes(table: Table) -> str:
    """Padded, so that it also reads well in a terminal."""
    columns, rows = [], [row for row, _ in table.text_rows()]
    for column, *cells in zip(table.columns, *rows, strict=True):
        texts = [escapes.markdown(text) for text in (column.heading, *cells)]
        width = max(3, *map(len, texts))
        padded = [text.rjust(width) if column.numeric else text.ljust(width) for text in texts]
        columns.append([padded[0], "-" * (width - 1) + (":" if column.numeric else "-"), *padded[1:]])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def as_latex(study: Study) -> str:
    floats = ("\n".join(_float(table, study)) for table in tables_of(study))
    return "% Needs \\usepackage{booktabs,graphicx}.\n" + "\n\n".join(floats) + "\n"


def _float(table: Table, study: Study) -> Iterator[str]:
    title = f"{study.title.rstrip('.')}. " if study.title else ""
    yield from (
        r"\begin{table*}",
        r"\centering\small",
        rf"\caption{{{escapes.latex(title + table.caption)}}}",
    )
    # It shrinks only if it is too tall or too wide for the page.
    yield r"\par\smallskip"
    yield r"\resizebox*{!}{\ifdim\totalheight>.7\textheight.7\textheight\else\totalheight\fi}{%"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{{''.join('r' if column.numeric else 'l' for column in table.columns)}}}"
    yield r"\toprule"
    yield " & ".join(escapes.latex(column.heading) for column in table.columns) + r" \\"
    for row, start in table.text_rows():
        yield from [r"\midrule"] * start
        # Braced, since a rule of booktabs would take a leading parenthesis as its own.
        first, *others = map(escapes.latex, row)
        yield " & ".join([f"{{{first}}}" if first.startswith("(") else first, *others]) + r" \\"
    yield from (r"\bottomrule", r"\end{tabular}}}", r"\par\smallskip\footnotesize\raggedright")
    for text in (*(note.text for note in table.notes), *study.notes):
        yield escapes.latex(text) + r"\par"
    yield r"\end{table*}"


_FIELDS = (
    *("label", "method", "status", "seeds", "checkpoint", "attack", "title", "mean", "sample_sd", "n"),
    *("published", "published_sd", "source", "data", "split", "samples", "eps", "norm", "step_size"),
    *("restarts", "balanced", "scored_in_training", "split_chose_checkpoint", "seconds", "seconds_sample_sd"),
    *("time_over_fgsm_rs", "published_time", "peak_memory_gib", "hardware", "warnings", "notes"),
)


def as_csv(study: Study) -> str:
    """One record for each score, with its conditions, so that no filter can part it from them."""
    out = io.StringIO()
    writer = csv.DictWriter(out, _FIELDS, lineterminator="\n")
    writer.writeheader()
    for summary in summarize(study.groups):
        for line in summary.lines:
            scores = [
                _of_score(line, attack, summary.conditions)
                for attack in summary.attacks
                if summary.conditions and attack in line.scores
            ]
            for score in scores or [{}]:
                writer.writerow({key: _field(value) for key, value in (_of_line(line) | score).items()})
    return out.getvalue()


def _field(value: Any) -> Any:
    if isinstance(value, str):
        return escapes.spreadsheet(value)
    return f"{value:.10g}" if isinstance(value, float) else value


def _of_line(line: Line) -> dict[str, Any]:
    group = line.group
    notes = [f"{trial.name}: {collapse_text(trial)}" for trial in line.trials if trial.collapse is not None]
    notes += [f"{trial.name}: {trial.detail}" for trial in line.trials if trial.detail]
    fields: dict[str, Any] = {
        "label": group.label,
        "method": group.method,
        "status": line.status,
        "seeds": " ".join(str(trial.seed) for trial in line.trials if trial.seed is not None),
        "checkpoint": line.checkpoint,
        "warnings": " | ".join(line.warnings),
        "notes": " | ".join(filter(None, [*notes, group.missing, *group.notes])),
    }
    if cost := line.cost:
        fields |= {
            "seconds": cost.seconds and cost.seconds.mean,
            "seconds_sample_sd": cost.seconds and cost.seconds.deviation,
            "time_over_fgsm_rs": cost.relative,
            "peak_memory_gib": cost.peak_memory and cost.peak_memory / GIB,
            "hardware": cost.hardware,
        }
    if line.published:
        fields |= {"source": line.published.source, "published_time": line.published.time}
    return fields


def _of_score(line: Line, attack: Attack, conditions: Conditions) -> dict[str, Any]:
    step_size = conditions.eps / 4 if attack.step_size is None else attack.step_size
    return {
        **dict(zip(("mean", "sample_sd", "n"), line.scores[attack], strict=True)),
        **dict(zip(("published", "published_sd"), line.published_score(attack) or (None, None), strict=True)),
        **{key: getattr(conditions, key) for key in ("data", "split", "samples", "eps", "norm", "balanced")},
        "attack": attack.name,
        "title": str(attack),
        "step_size": step_size if attack.name.startswith(("pgd-", "cw-")) else None,
        "restarts": attack.restarts,
        "scored_in_training": conditions.in_training,
        "split_chose_checkpoint": line.chose_checkpoint,
    }
