"""spmdsim fit-target: prints a target file whose kernels are fitted to profiles, and its links to nccl-tests."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from spmdsim.errors import InputError
from spmdsim.records.units import format_bytes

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
    tables: dict[str, Any] = {"measured": start.measured}
    sources: dict[str, str] = {}
    profiles = [path for path in options.logs if holds_profile(path)]
    logs = [path for path in options.logs if path not in profiles]
    for paths, fit, what in (profiles, _fit_kernels, "profiles"), (logs, _fit_links, "nccl-tests"):
        if paths:
            fitted = fit(start, paths)
            tables |= fitted | {"measured": sorted({*tables["measured"], *fitted["measured"]})}
            sources |= targets.cited(fitted, f"Fitted to {what}: {', '.join(path.name for path in paths)}")
    print(targets.to_toml(options.base, tables, sources), end="")
    return 0


def _fit_links(start: Target, logs: Sequence[Path]) -> dict[str, Any]:
    from spmdsim.cost import fit, nccl_tests

    sized, timings = nccl_tests.machine_of(start, [row for path in logs for row in nccl_tests.rows_of(path)])
    fitted = fit.fit(sized, timings)
    fit.check_possible(sized, fitted, timings)
    before, after = (fit.errors(target, timings) for target in (sized, fitted))
    worst = timings[after.argmax()]
    print(
        f"NVLink or its like joins {fitted.largest_slice[0]} GPUs. On these {len(timings)} times the median error was "
        f"{median(before):.0%}, and is {median(after):.0%}. The worst is {after.max():.0%}, for the {worst.kind} of "
        f"{format_bytes(int(worst.bytes))} on {worst.devices} GPUs.",
        file=sys.stderr,
    )
    families = {"the network" if timing.crosses_nodes else "collectives" for timing in timings}
    return {"measured": sorted(families), **fit.link_tables(start, fitted)}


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
    return {"measured": fit_kernels.families_of(timed), "compute": figures}
