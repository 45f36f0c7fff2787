"""Fits the built-in GPU targets to tables of timings, and prints the figures for their files.

    python tools/fit_targets.py --ops h100-ops.jsonl.xz tools/h200-ops.jsonl.xz --matmuls matmuls.csv --profiles lm/
    python tools/fit_targets.py --collectives collectives.csv --matmuls matmuls.csv

Rows whose `use` is `fit` are fitted, and the error is given on the others. Only the H200's are ours to ship.

ops          single ops at random sizes, timed with jax.profiler under jax 0.11.2 on an H100 SXM and on an H200. Each
             line is JSON with the op's `name`, `module`, `chip` and `seconds`: its kernels' own time, or for loops,
             solvers and offloading the whole span. The H200's table leaves out the spans that waited for its slow host
profiles     of whole programs on one H100, which give only the load above which it lowers its clock
collectives  `source, target, kind, group_size, bytes, microseconds, use`, from nccl-tests and XLA's table. The
             source `two-nodes` says that half of a group is on another node
matmuls      `target, dtype, b, m, n, k, microseconds, use`, from XLA's table of matmuls

Each target's `[sources]` names the repositories of the last two.
"""

import argparse
import csv
import dataclasses
import json
import lzma
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np

import spmdsim
from spmdsim.cost import fit, targets
from spmdsim.cost.fit_kernels import Sample, fit_compute, ratios, samples_of, with_compute
from spmdsim.cost.kernels.graph import kernels_of
from spmdsim.cost.kernels.models.fusions import Loop
from spmdsim.cost.targets import Target

Row = dict[str, str]
LONG_ENOUGH = 2e-4  # A shorter kernel counts for less, as it does in a step.
SHARED = ("startup", "memory_efficiency", "cache_speedup", "vector_efficiency")
ELEMENTS = {"bf16": "bfloat16", "f8e4m3fn": "float8_e4m3fn"}


def timings(rows: list[Row]) -> list[fit.Timing]:
    def timing(row: Row) -> fit.Timing:
        size = int(row["group_size"])
        per_node = size // 2 if row["source"] == "two-nodes" else size
        return fit.Timing(row["kind"], size, per_node, float(row["bytes"]), float(row["microseconds"]) / 1e6)

    return list(map(timing, rows))


def fit_links(target: Target, fitted: list[Row], judged: list[Row]) -> str:
    changed = fit.fit(target, timings(fitted))
    return printed(target, fit.link_tables(target, changed), np.median(fit.errors(changed, timings(judged))))


def sample(plan: spmdsim.Plan, seconds: float, timed_on: Target | None = None) -> Sample:
    """A chip that it was `timed_on` has the figures of the one that is fitted, beside its own peaks."""

    def estimate(chip: Target) -> float:
        return plan.cost(dataclasses.replace(timed_on or chip, compute=chip.compute)).step_seconds

    return Sample(estimate, seconds, min(seconds / LONG_ENOUGH, 1) ** 0.75)


def matmul_sample(row: Row) -> Sample:
    b, m, n, k = (int(row[size]) for size in "bmnk")
    shapes = (jax.ShapeDtypeStruct(shape, ELEMENTS[row["dtype"]]) for shape in ((b, m, k), (b, k, n)))
    plan = spmdsim.predict(partial(jax.numpy.matmul, preferred_element_type="bfloat16"), *shapes, platform="gpu")
    return sample(plan, float(row["microseconds"]) / 1e6)


def fit_matmuls(start: Target, fitted: list[Row], judged: list[Row]) -> str:
    figures = fit_compute(start, list(map(matmul_sample, fitted)), lambda name: name.startswith("matmul"))
    error = np.median(abs(ratios(with_compute(start, figures), list(map(matmul_sample, judged))) - 1))
    return printed(start, {"compute": figures}, error)


def fit_ops(rows: list[Row], matmuls: list[Row], profiles: list[Path]) -> str:
    """The figures that all kernels share come first, from XLA's own fusions, so that no library can bend them."""
    chips = {name: targets.load(re.search(r"H\d00", name)[0]) for name in {row["chip"] for row in rows}}
    chip = chips[rows[0]["chip"]]
    samples, figures = defaultdict(list), {}
    for row in rows:
        plan = spmdsim.predict(row["module"], platform="gpu").optimized()
        is_plain = all(isinstance(work, Loop) for work, _ in kernels_of(plan._prediction).works())
        kind = "plain" if is_plain and not plan.cost(chip).host_seconds else "library"
        is_fitted = row["use"] == "fit" and "f8E" not in row["module"]  # The one in f8 is too small to show its rate.
        samples[kind if is_fitted else "judge"].append(sample(plan, float(row["seconds"]), chips[row["chip"]]))
    own = [row for row in matmuls if (row["target"], row["dtype"], row["use"]) == (chip.name, "bf16", "fit")]
    samples["library"] += map(matmul_sample, own)  # Some of its f8 rows are quicker than the chip's peak.
    stages: list[tuple[list[Sample], Callable[[str], bool]]] = [
        (samples["plain"], lambda name: name in SHARED),
        (samples["plain"] + samples["library"], lambda name: name not in (*SHARED, "sustained_duty")),
    ]
    whole = [each for path in profiles for each in samples_of(spmdsim.read_profile(path)._timed_work(chip), chip)]
    stages.append((whole, "sustained_duty".__eq__))
    for stage, only in stages:
        figures |= fit_compute(chip, stage, only)
        chip = with_compute(chip, figures)
    return printed(
        chip, {"compute": figures}, np.median(abs(ratios(chip, samples["judge"]) - 1)) if samples["judge"] else 0
    )


def printed(target: Target, tables: dict, error: float) -> str:
    return f"# median error {error:.1%}\n{targets.to_toml(target.name, tables, {})}"


def table(path: Path | None) -> list[Row]:
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines())) if path else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("ops", "profiles"):
        parser.add_argument(f"--{name}", type=Path, nargs="+", default=[])
    for name in ("collectives", "matmuls"):
        parser.add_argument(f"--{name}", type=Path)
    options = parser.parse_args()
    if options.ops:
        lines = [line for path in options.ops for line in lzma.decompress(path.read_bytes()).splitlines()]
        print(fit_ops(list(map(json.loads, lines)), table(options.matmuls), options.profiles))
    for path, fitting in (options.collectives, fit_links), (options.matmuls, fit_matmuls):
        rows = [] if options.ops and fitting is fit_matmuls else table(path)
        for name in dict.fromkeys(row["target"] for row in rows):
            own = [row for row in rows if row["target"] == name]
            fitted, judged = [r for r in own if r["use"] == "fit"], [r for r in own if r["use"] != "fit"]
            print(fitting(targets.load(name), fitted, judged))


if __name__ == "__main__":
    main()
