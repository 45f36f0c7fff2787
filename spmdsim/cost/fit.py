"""Fits the figures of a target's links to timed collectives, such as those that nccl-tests prints.

The fit minimises relative errors, and is forgiving of outliers. It is pulled gently towards the target that it starts
from, so that what the measurements say nothing about stays as it was.
"""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from spmdsim.cost.targets.target import MEASURED_KINDS, Link, Target, TargetError
from spmdsim.cost.timing import pattern
from spmdsim.cost.topology import place

_PULL = 0.05
_LEAST = 1e-7  # Seconds. The fit works on logarithms, so it cannot start from zero.


class Timing(NamedTuple):
    """One collective over `devices`, of which `per_node` share a node. `bytes` is the larger of operand and result."""

    kind: str
    devices: int
    per_node: int
    bytes: float
    seconds: float


def fit(start: Target, timings: Sequence[Timing]) -> Target:
    """Timings within a node set `[links]`, and then those between nodes set `[network]`."""
    if start.kind != "switch":
        raise TargetError(f"{start.name} is a torus, and nccl-tests times GPUs. Start from a GPU, such as h100.")
    fitted = dataclasses.replace(start, slice_shape=None)
    if inside := [timing for timing in timings if timing.devices == timing.per_node]:
        fitted = _fit_link(fitted, "link", inside)
    if between := [timing for timing in timings if timing.devices > timing.per_node]:
        fitted = _fit_link(fitted, "network", between)
    return fitted


def median_error(target: Target, timings: Sequence[Timing]) -> float:
    return statistics.median(abs(estimates(target, timings) / [timing.seconds for timing in timings] - 1))


def estimates(target: Target, timings: Sequence[Timing]) -> np.ndarray:
    patterns = {
        (kind, devices, per_node): pattern(
            kind, [range(devices)], place([("all", devices)], target, slice_shape=[per_node])
        )
        for kind, devices, per_node in {timing[:3] for timing in timings}
    }
    return np.array([patterns[timing[:3]].seconds(timing.bytes) for timing in timings])


def _fit_link(start: Target, field: str, timings: Sequence[Timing]) -> Target:
    link: Link = getattr(start, field) or start.link
    shares = dict.fromkeys(MEASURED_KINDS, 1.0) | dict(link.efficiency)
    small = link.by_group_size[:-1]  # The last is the size that the others are measured against.
    first = np.log(
        [*np.maximum([start.startup, link.latency, link.ramp], _LEAST), *shares.values(), *(s for _, s in small)]
    )

    def target(logarithms: np.ndarray) -> Target:
        startup, latency, ramp, *rest = np.exp(logarithms).tolist()
        by_size = (*zip((size for size, _ in small), rest[len(shares) :]), *link.by_group_size[-1:])
        changed = Link(link.bandwidth, latency, tuple(zip(shares, rest)), by_size, ramp)
        if field == "network":
            return dataclasses.replace(start, network=changed)
        return dataclasses.replace(start, link=changed, startup=startup)

    def errors(logarithms: np.ndarray) -> np.ndarray:
        ratios = estimates(target(logarithms), timings) / [timing.seconds for timing in timings]
        return np.concatenate([np.log(ratios), _PULL * (logarithms - first)])

    # A link that is not the slowest part of any collective shows no slope, so one start has it much slower.
    slower = first - np.log([1, 1, 1, *[30] * len(shares), *[1] * len(small)])
    options: dict[str, Any] = {"bounds": (first - 12, first + 12), "loss": "soft_l1", "f_scale": 0.1}
    return target(min((least_squares(errors, x, **options) for x in (first, slower)), key=lambda found: found.cost).x)


def link_tables(fitted: Target, timings: Sequence[Timing]) -> dict[str, dict[str, Any]]:
    """The tables of a target's file that the timings have changed."""
    tables = {}
    if any(timing.devices == timing.per_node for timing in timings):
        tables["links"] = {"startup": fitted.startup, **_link_table(fitted.link)}
    if fitted.network and any(timing.devices > timing.per_node for timing in timings):
        tables["network"] = _link_table(fitted.network)
    return tables


def _link_table(link: Link) -> dict[str, Any]:
    shares = {"efficiency": dict(link.efficiency), "by_group_size": dict(link.by_group_size)}
    return {"latency": link.latency, "ramp": link.ramp} | {name: table for name, table in shares.items() if table}
