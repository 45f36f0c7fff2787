"""Fits the built-in GPU targets to tables of timings, and prints the figures for their files.

    python tools/fit_targets.py collectives.csv matmuls.csv

The tables are not ours to ship: each target's `[sources]` says where its rows came from. Their columns are
`target, kind, group_size, bytes, microseconds, use` and `target, dtype, b, m, n, k, microseconds, use`. Rows whose
`use` is `fit` are fitted, and the error is given on the others.
"""

import argparse
import csv
import dataclasses
from pathlib import Path

import msgspec
import numpy as np
from scipy.optimize import least_squares

from spmdsim.cost import fit, targets
from spmdsim.cost.targets import Target

Row = dict[str, str]


def timings(rows: list[Row]) -> list[fit.Timing]:
    sizes = [int(row["group_size"]) for row in rows]
    return [fit.Timing(r["kind"], n, n, float(r["bytes"]), float(r["microseconds"]) / 1e6) for r, n in zip(rows, sizes)]


def fit_links(target: Target, fitted: list[Row], judged: list[Row]) -> str:
    target = fit.fit(target, timings(fitted))
    error = fit.median_error(target, timings(judged))
    return targets.to_toml(target.name, fit.link_tables(target, timings(fitted)), f"median error {error:.1%}")


def matmul_ratios(target: Target, rows: list[Row]) -> np.ndarray:
    """Estimated over measured time. The results are bf16."""
    ratios = []
    for row in rows:
        b, m, n, k = (int(row[size]) for size in "bmnk")
        size = b * ((m + n) * k * (2 if row["dtype"] == "bf16" else 1) + 2 * m * n)
        ratios.append(target.matmul_seconds(2 * b * m * n * k, size, row["dtype"]) * 1e6 / float(row["microseconds"]))
    return np.array(ratios)


def fit_matmuls(start: Target, fitted: list[Row], judged: list[Row]) -> str:
    """No efficiency may pass 1, whatever a table says."""

    def target(figures: np.ndarray) -> Target:
        startup, ramp, bf16, f8 = figures
        changes = {"matmul_startup": startup / 1e6, "matmul_ramp": ramp / 1e6}
        compute = msgspec.structs.replace(start.compute, matmul_efficiency={"bf16": bf16, "f8": f8}, **changes)
        return dataclasses.replace(start, compute=compute)

    best = least_squares(
        lambda figures: np.log(matmul_ratios(target(figures), fitted)),
        [5, 1, 0.7, 0.7],
        bounds=(0, [100, 100, 1, 1]),
        loss="soft_l1",
        f_scale=0.1,
    ).x
    error = np.median(abs(matmul_ratios(target(best), judged) - 1))
    return (
        f"[compute]  # median error {error:.1%}\nmatmul_startup = {best[0]:.2f}e-6\nmatmul_ramp = {best[1]:.2f}e-6\n"
        f"matmul_efficiency = {{ bf16 = {best[2]:.2f}, f8 = {best[3]:.2f} }}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("collectives", type=Path)
    parser.add_argument("matmuls", type=Path)
    options = parser.parse_args()
    for path, fitting in (options.collectives, fit_links), (options.matmuls, fit_matmuls):
        rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
        for name in dict.fromkeys(row["target"] for row in rows):
            own = [row for row in rows if row["target"] == name]
            fitted, judged = [r for r in own if r["use"] == "fit"], [r for r in own if r["use"] != "fit"]
            print(f"# {name}\n{fitting(targets.load(name), fitted, judged)}\n")


if __name__ == "__main__":
    main()
