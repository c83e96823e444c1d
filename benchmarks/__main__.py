"""python -m benchmarks COMMAND. Each command has its own --help."""

import argparse
import importlib
import os
import sys

_COMMANDS = {
    "kernels": "each kernel against eager PyTorch and torch.compile",
    "steps": "whole training steps against the plain, bf16 and tuned baselines",
    "evaluation": "our AutoAttack against the reference code",
    "loaders": "each loader against a DataLoader and ffcv, and how streaming scales",
    "compat": "each stand-in against its original, in a user's loop",
    "commands": "each command and Python entry point, from a new process",
    "ledger": "launches, FLOPs and bytes of the GPU step, with no GPU",
    "gpu": "the GPU tests, the benchmarks and a profile, each under a time limit",
    "tables": "markdown tables from the benchmarks' JSON",
}


def main(argv: list[str]) -> int:
    """The exit status is 1 if anything failed to run. A missed target is a result, not a failure."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="\n".join(f"  {name:10} {summary}" for name, summary in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=_COMMANDS)
    command = parser.parse_args(argv[:1]).command
    # A silent fall back to a slower path would be timed under the fast one's name.
    os.environ["FASTCORE_AT_STRICT"] = "1"
    if (report := importlib.import_module(f"benchmarks.{command}").main(argv[1:])) is None:
        return 0

    from benchmarks.report import failures
    from benchmarks.tables import render

    print(render(report))
    return 1 if failures(report["results"]) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
