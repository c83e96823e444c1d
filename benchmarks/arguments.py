"""The command-line options that the benchmarks share."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path

import torch


def names_from(choices: Collection[str]) -> Callable[[str], list[str]]:
    """Parses a comma-separated list, or "all"."""

    def parse(text: str) -> list[str]:
        names = list(choices if text == "all" else dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"unknown name {unknown[0]!r}; use {', '.join(choices)}")
        return names

    return parse


def add_names(
    parser: argparse.ArgumentParser, flag: str, choices: Collection[str], default: str = ""
) -> None:
    parser.add_argument(
        flag,
        type=names_from(choices),
        default=default or ",".join(choices),
        help=f"all, or comma-separated from: {', '.join(choices)} (default: {default or 'all'})",
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def _device(name: str) -> torch.device:
    if name not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError("use cpu or cuda; CUDA_VISIBLE_DEVICES picks among GPUs")
    if name == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("PyTorch sees no CUDA device")
    return torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")


def json_parser(benchmark: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks {benchmark}", description=description)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def report_parser(benchmark: str, description: str | None) -> argparse.ArgumentParser:
    parser = json_parser(benchmark, description)
    parser.add_argument("--device", type=_device, default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def timing_parser(benchmark: str, description: str | None, burst: float) -> argparse.ArgumentParser:
    parser = report_parser(benchmark, description)
    parser.add_argument("--rounds", type=positive, default=11, help="timed rounds (default: %(default)s)")
    parser.add_argument(
        "--burst", type=float, default=burst, help="seconds of each contender a round (default: %(default)s)"
    )
    return parser
