"""Prints the markdown tables for the docs, from the JSON that the benchmarks write."""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.report import Entry, failures

_PROFILE_ROWS = 30


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def plain(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        padded = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        return "\n".join([self.title, *padded])

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        escaped = ([cell.replace("|", "\\|").replace("<", "\\<") for cell in line] for line in lines)
        return "\n".join([self.title, "", *(f"| {' | '.join(line)} |" for line in escaped)])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _cell(entry: Entry, key: str, form: str = "") -> str:
    if "error" in entry:
        return "failed"
    if (value := entry.get(key)) is None:
        return "-"
    if isinstance(value, dict):
        return f"{_number(value['q50'])} ({_number(value['q20'])}-{_number(value['q80'])})"
    return form.format(value) if form else _number(value)


def _kernel_tables(report: Entry) -> Iterator[Table]:
    clocks = {"device_us": "Device, µs"} if report["hardware"]["device"] == "cuda" else {}
    clocks["call_us"] = "Python call, µs"
    for size in dict.fromkeys(result["size"] for result in report["results"]):
        results = [result for result in report["results"] if result["size"] == size]
        yield Table(
            f"Kernels on {' x '.join(map(str, results[0]['shape']))} ({size}): median (20%-80%). "
            f"A copy moves {_number(report['copy_gb_per_s'])} GB/s.",
            ["Kernel", "Version", *clocks.values(), "GB/s", "Of copy"],
            [
                [
                    result["name"],
                    entry["name"],
                    *(_cell(entry, key) for key in (*clocks, "gb_per_s")),
                    _cell(entry, "share_of_copy", "{:.0%}"),
                ]
                for result in results
                for entry in result["contenders"]
            ],
        )


def _step_tables(report: Entry) -> Iterator[Table]:
    if not report["results"]:
        return
    memory = "Peak MB" if report["hardware"]["device"] == "cuda" else "Peak MB over rest"
    yield Table(
        f"{report['model']}, batch {report['batch_size']}, {report['image_size']} pixels: median (20%-80%). "
        "Speed-up is over the best baseline. Only ours-checked checks its batches' values. "
        f"A matrix product peaks at {_number(report['peak_tflops'])} TFLOP/s.",
        ["Method", "Variant", "ms a step", "Speed-up", "Of peak", memory, "First step, s", "Caches"],
        [
            [
                result["name"],
                entry["name"],
                _cell(entry, "ms"),
                _cell(entry, "speed_up", "{:.2f}x"),
                _cell(entry, "share_of_peak", "{:.0%}"),
                _cell(entry, "peak_mb"),
                _cell(entry, "first_step_s"),
                _cell(entry, "caches", "{}"),
            ]
            for result in report["results"]
            for entry in result["variants"]
        ],
    )
    for result in report["results"]:
        if kernels := result.get("profile", {}).get("kernels"):
            yield _profile_table(result["name"], kernels)


def _profile_table(method: str, kernels: list[Entry]) -> Table:
    def summed(name: str, rows: list[Entry]) -> Entry:
        return {"kernel": name} | {key: sum(row[key] for row in rows) for key in ("calls", "us")}

    rest, total = kernels[_PROFILE_ROWS:], summed("all", kernels)
    shown = [*kernels[:_PROFILE_ROWS], *[summed(f"{len(rest)} others", rest)] * bool(rest), total]
    return Table(
        f"Our {method} step, by kernel.",
        ["Kernel", "Calls", "µs", "Share"],
        [
            [row["kernel"][:70], f"{row['calls']:g}", _number(row["us"]), f"{row['us'] / total['us']:.1%}"]
            for row in shown
        ],
    )


def count_cells(count: Entry) -> list[str]:
    return [f"{count['launches']:,}", f"{count['tflop']:.2f}", f"{count['gb']:.2f}"]


def _ledger_tables(report: Entry) -> Iterator[Table]:
    for ledger in report["results"]:
        yield Table(
            f"{ledger['model']}, batch {ledger['batch_size']}: counts, not timings.",
            ["Method", "Step", "Launches", "TFLOP", "GB"],
            [
                [name, side, *count_cells(sides[side])]
                for name, sides in ledger["methods"].items()
                for side in ("ours", "stock")
            ],
        )


def _evaluation_tables(report: Entry) -> Iterator[Table]:
    for result in report["results"]:
        title = "AutoAttack on {model} and {data}, eps {eps:.4g} ({norm}).".format(**result)
        if "speed_up" in result:
            ours, theirs = result["contenders"]
            title += (
                f" Speed-up {result['speed_up']:.2f}x. Of {theirs['samples']:,} images, "
                f"{result['survive_only_ours']} survive only ours, and {result['survive_only_reference']} "
                "only the reference."
            )
            if theirs["samples"] < ours["samples"]:
                title += (
                    " The reference had fewer images, so rates an image are compared, and its rate is "
                    f"credited {theirs['full_batch_gain']:.2f}x for fuller batches."
                )
        counts = {"samples": "Images", "survivors": "Survivors", "batch_size": "Batch", "how": "In"}
        times = {"seconds": "Seconds", "ms_an_image": "ms an image", "start_up_s": "Start-up before, s"}
        rows = [
            [
                entry["name"],
                *(_cell(entry, key, "{}") for key in counts),
                *(_cell(entry, key) for key in times),
            ]
            for entry in result["contenders"]
        ]
        yield Table(title, ["Version", *counts.values(), *times.values()], rows)
        rows = [
            [entry["name"], lap["stage"], f"{lap['survivors']:,}", _number(lap["seconds"])]
            for entry in result["contenders"]
            for lap in entry.get("stages", [])
        ]
        yield Table("By stage.", ["Version", "Stage", "Survivors", "Seconds"], rows)


def _loader_tables(report: Entry) -> Iterator[Table]:
    setting = f"batch {report['batch_size']}, {report['workers']} workers: median (20%-80%)."
    for result in report["results"]:
        if "contenders" in result:
            stored = f"{result['images']:,} {result['name']} images of {_number(result['kb_an_image'])} kB"
            rows = [[entry["name"], _cell(entry, "images_per_s")] for entry in result["contenders"]]
            yield Table(
                f"{stored}, to {result['shape'][1]} pixels, {setting}", ["Loader", "Images a second"], rows
            )
        elif "feeds" in result:
            rows = [[e["name"], _cell(e, "ms"), _cell(e, "waiting", "{:.1%}")] for e in result["feeds"]]
            yield Table(f"FGSM-RS on {result['model']}, {setting}", ["Feed", "ms a step", "Waiting"], rows)
        else:
            costs = {
                "file_mb": "File, MB",
                "seconds": "Seconds",
                "user_seconds": "User",
                "system_seconds": "System",
                "peak_mb": "Peak MB",
            }
            rows = [
                [r["name"], f"{r['images']:,}", *(_cell(r, key) for key in costs)] for r in result["runs"]
            ]
            yield Table("Packing, and one streamed epoch.", ["Work", "Images", *costs.values()], rows)


def _compat_tables(report: Entry) -> Iterator[Table]:
    yield Table(
        f"{report['model']}, batch {report['batch_size']}: median (20%-80%). "
        "The weights change between calls. A loop adds the user's training step, or for APGD their scoring.",
        ["Stand-in", "Timed", "Original, ms", "Ours, ms", "Speed-up", "Our first call, s"],
        [
            [
                result["name"],
                scope["name"],
                *(_cell(entry, "ms") for entry in scope["contenders"]),
                _cell(scope, "speed_up", "{:.2f}x"),
                _cell(scope["contenders"][1], "first_call_s"),
            ]
            for result in report["results"]
            for scope in result["scopes"]
        ],
    )


def _command_tables(report: Entry) -> Iterator[Table]:
    results = report["results"]
    yield Table(
        "Seconds from a new process: median (20%-80%).",
        [
            "",
            *(f"{result['images']:,} images of {'x'.join(map(str, result['shape']))}" for result in results),
        ],
        [
            [entries[0]["name"], *(_cell(entry, "seconds") for entry in entries)]
            for entries in zip(*(result["commands"] for result in results), strict=True)
        ],
    )


def _stage_tables(report: Entry) -> Iterator[Table]:
    yield Table(
        "Stages.",
        ["Stage", "Outcome", "Seconds", "Limit"],
        [
            [stage["name"], stage.get("error", "passed"), f"{stage['seconds']:.0f}", f"{stage['limit']:.0f}"]
            for stage in report["results"]
        ],
    )


def _target_table(report: Entry) -> Table:
    return Table(
        "Targets.",
        ["For", "Target", "Measured", "Outcome"],
        [
            [result["name"], target["target"], _number(target["value"]), "met" if target["met"] else "missed"]
            for result in report["results"]
            for target in result.get("targets", [])
        ],
    )


_TABLES: dict[str, Callable[[Entry], Iterator[Table]]] = {
    "kernels": _kernel_tables,
    "steps": _step_tables,
    "evaluation": _evaluation_tables,
    "loaders": _loader_tables,
    "compat": _compat_tables,
    "commands": _command_tables,
    "ledger": _ledger_tables,
    "gpu": _stage_tables,
}


def render(report: Entry, style: Callable[[Table], str] = Table.plain) -> str:
    tables = [*_TABLES[report["benchmark"]](report), _target_table(report)]
    parts = [style(table) for table in tables if table.rows]
    if report["benchmark"] != "gpu":
        parts += [f"Failed: {failure}" for failure in failures(report["results"])]
    if not report["complete"]:
        parts.append("This run was cut short.")
    versions = report["versions"]
    source = f"{report['hardware']['name']}; torch {versions['torch']}, Triton {versions['triton']}"
    return "\n\n".join([*parts, f"{source}; `{report['command']}`"])


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks tables", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.json")
    parts = []
    for path in parser.parse_args(argv).files:
        try:
            parts.append(render(json.loads(path.read_text()), Table.markdown))
        except OSError as error:
            parser.error(f"cannot read {path}: {error.strerror}")
        except (ValueError, KeyError, TypeError):
            parser.error(f"{path} is not a benchmark's JSON")
    print("\n\n".join(parts))
