"""spmdsim fit-target: prints a target file whose kernels are fitted to profiles, and its links to nccl-tests."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spmdsim.errors import InputError

if TYPE_CHECKING:
    from spmdsim.cost.targets import Target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", help="the built-in target to start from, such as h100")
    kinds = "what all_reduce_perf and its like printed, or a profile that jax.profiler wrote"
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help=kinds)
    parser.epilog = "Save it with `> cluster.toml`, and then pass --target cluster.toml."


def run(options: argparse.Namespace) -> int:
    from spmdsim.cost import targets
    from spmdsim.xla.profile.programs import holds_profile

    if options.base not in targets.names():
        raise InputError(f"There is no built-in target {options.base}. Choose from {', '.join(targets.names())}.")
    start = targets.load(options.base)
    tables: dict[str, Any] = {}
    sources: dict[str, str] = {}
    profiles = [path for path in options.logs if holds_profile(path)]
    logs = [path for path in options.logs if path not in profiles]
    for paths, fit, what in (profiles, _fit_kernels, "profiles"), (logs, _fit_links, "nccl-tests"):
        if paths:
            tables |= (fitted := fit(start, paths))
            sources |= targets.cited(fitted, f"Fitted to {what}: {', '.join(path.name for path in paths)}")
    print(targets.to_toml(options.base, tables, sources), end="")
    return 0


def _fit_links(start: Target, logs: Sequence[Path]) -> dict[str, Any]:
    from spmdsim.cost import fit, nccl_tests

    timings = [timing for path in logs for timing in nccl_tests.timings(path)]
    fitted = fit.fit(start, timings)
    before, after = (fit.median_error(target, timings) for target in (start, fitted))
    print(f"On these {len(timings)} times the median error was {before:.0%}, and is {after:.0%}.", file=sys.stderr)
    return fit.link_tables(fitted, timings)


def _fit_kernels(start: Target, paths: Sequence[Path]) -> dict[str, Any]:
    from spmdsim.cost import fit_kernels
    from spmdsim.xla import read_profile

    profiles = [read_profile(path)._timed_work(start) for path in paths]
    timed = [kernel for kernels in profiles for kernel in kernels]
    samples = [sample for kernels in profiles for sample in fit_kernels.samples_of(kernels, start)]
    if not samples:
        raise InputError("No kernel in these profiles has a model to fit. Profile a step that computes something.")
    figures = fit_kernels.fit_compute(start, samples)
    fitted = fit_kernels.with_compute(start, figures)
    before, after = (fit_kernels.mean_error(target, samples) for target in (start, fitted))
    print(f"On these {len(timed)} kernels the error by time was {before:.0%}, and is {after:.0%}.", file=sys.stderr)
    return {"measured": sorted({*start.measured, *fit_kernels.families_of(timed)}), "compute": figures}
