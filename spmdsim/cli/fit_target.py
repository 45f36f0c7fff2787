"""spmdsim fit-target: prints a target file whose links are fitted to the output of nccl-tests."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from spmdsim.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", help="the built-in target to start from, such as h100")
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="what all_reduce_perf and its like printed")
    parser.epilog = "Save it with `> cluster.toml`, and then pass --target cluster.toml."


def run(options: argparse.Namespace) -> int:
    from spmdsim.cost import fit, nccl_tests, targets

    if options.base not in targets.names():
        raise InputError(f"There is no built-in target {options.base}. Choose from {', '.join(targets.names())}.")
    start = targets.load(options.base)
    timings = [timing for path in options.logs for timing in nccl_tests.timings(path)]
    fitted = fit.fit(start, timings)
    source = f"Fitted to nccl-tests: {', '.join(path.name for path in options.logs)}"
    print(targets.to_toml(options.base, fit.link_tables(fitted, timings), source), end="")
    before, after = (fit.median_error(target, timings) for target in (start, fitted))
    print(f"On these {len(timings)} times the median error was {before:.0%}, and is {after:.0%}.", file=sys.stderr)
    return 0
