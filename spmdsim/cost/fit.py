"""Fits the figures of a target's links to timed collectives, such as those that nccl-tests prints.

The largest size of each kind gives a first guess of its efficiency. The fit then minimises relative errors, and is
forgiving of outliers. It is pulled gently towards the target that it starts from, so that what the measurements say
nothing about stays as it was. Only a kind that was not timed follows the others: a slow network is slow for them all.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from spmdsim.cost.targets.target import MEASURED_KINDS, Link, Target, TargetError
from spmdsim.cost.timing import Pattern, pattern
from spmdsim.cost.topology import place
from spmdsim.records.units import format_bytes, format_seconds

_PULL = 0.02
_LEAST, _LONGEST = 1e-7, 0.5  # Seconds. The fit works on logarithms, so it cannot reach zero.
_SMALL = 1 << 16  # The bytes of a collective that is all start-up.
_LARGE, _WEIGHT_OF_LARGE = 1 << 28, 2  # A sweep has few such sizes, and a training step has little else.
_MOST_GAIN = 2  # Of a switch that does the sums, or of a tree between two nodes.
_MOST_SPEEDUP = 20  # Over the base's peak.
_WORST_AT_THE_END = 0.5


class Timing(NamedTuple):
    """One collective over `devices`, of which `per_node` share a node. `bytes` is the larger of operand and result."""

    kind: str
    devices: int
    per_node: int
    bytes: float
    seconds: float

    @property
    def crosses_nodes(self) -> bool:
        return self.devices > self.per_node


def fit(start: Target, timings: Sequence[Timing]) -> Target:
    """Timings within a node set `[links]`, and then those between nodes set `[network]`."""
    if start.kind != "switch":
        raise TargetError(f"{start.name} is a torus, and nccl-tests times GPUs. Start from a GPU, such as h100.")
    fitted = dataclasses.replace(start, slice_shape=None)
    if inside := [timing for timing in timings if not timing.crosses_nodes]:
        fitted = _fit_link(fitted, "link", inside)
    if between := [timing for timing in timings if timing.crosses_nodes]:
        fitted = _fit_link(fitted if inside else _with_quick_enough_nodes(fitted, between), "network", between)
    return fitted


def check_possible(start: Target, fitted: Target, timings: Sequence[Timing]) -> None:
    """Refuses a fit that misses the largest sizes, which a training step sends, or needs links that nobody has."""
    pairs = (start.link, fitted.link), (start.network, fitted.network)
    is_too_quick = any(old and new and new.bandwidth > _MOST_SPEEDUP * old.bandwidth for old, new in pairs)
    largest = _largest(timings)
    misses = np.where([timing.bytes >= _LARGE for timing in largest], errors(fitted, largest), 0)
    if is_too_quick or misses.max() > _WORST_AT_THE_END:
        kind, devices, _, size, seconds = largest[misses.argmax()]
        raise TargetError(
            f"No links like those of {start.name} do the {kind} of {format_bytes(int(size))} on {devices} GPUs in "
            f"{format_seconds(seconds)} and also give the other times. Check that the logs are of one machine, with "
            "times in microseconds, and start from that machine's chip."
        )


def errors(target: Target, timings: Sequence[Timing]) -> np.ndarray:
    return abs(ratios(target, timings) - 1)


def ratios(target: Target, timings: Sequence[Timing]) -> np.ndarray:
    patterns = {run: _pattern(target, timing) for run, timing in {t[:3]: t for t in timings}.items()}
    return np.array([patterns[timing[:3]].seconds(timing.bytes) / timing.seconds for timing in timings])


def _pattern(target: Target, timing: Timing) -> Pattern:
    placed = place([("all", timing.devices)], target, slice_shape=[timing.per_node])
    return pattern(timing.kind, [range(timing.devices)], placed)


def _largest(timings: Iterable[Timing]) -> list[Timing]:
    """Of each kind."""
    return list({timing.kind: timing for timing in sorted(timings, key=lambda timing: timing.bytes)}.values())


def _gain(target: Target, axis_name: str, timing: Timing) -> float:
    """How much more efficient one level would have to be, for its transfer to take all of that time."""
    transfers = _pattern(target, timing).transfers(timing.bytes)
    return sum(seconds for axis, seconds in transfers.items() if axis.name == axis_name) / timing.seconds


def _efficiencies(link: Link) -> dict[str, float]:
    return dict.fromkeys(MEASURED_KINDS, 1.0) | dict(link.efficiency)


def _with_quick_enough_nodes(start: Target, timings: Sequence[Timing]) -> Target:
    """A run between nodes shows that the links within them are at least as quick."""
    shares = _efficiencies(start.link)
    for timing in _largest(each for each in timings if not _pattern(start, each).is_of_two_nodes):
        shares[timing.kind] *= max(_gain(start, "node", timing), 1)
    link = dataclasses.replace(start.link, efficiency=tuple(shares.items()))
    return start if shares == _efficiencies(start.link) else dataclasses.replace(start, link=_within_its_peak(link))


def _fit_link(start: Target, field: str, timings: Sequence[Timing]) -> Target:
    runs = [_pattern(start, timing) for timing in {timing[:3]: timing for timing in timings}.values()]
    link: Link = getattr(start, field) or start.link
    if has_tree := any(run.is_of_two_nodes for run in runs):  # It gains nothing, unless the times show it.
        link = dataclasses.replace(link, two_nodes=1.0, two_nodes_ramp=link.ramp)
    start = _with(start, field, link)
    figures = _free_figures(start, field, timings, runs)

    def target(logarithms: np.ndarray) -> Target:
        found, shares = dict(zip(figures, np.exp(logarithms).tolist(), strict=True)), _efficiencies(link)
        others = statistics.geometric_mean(found[kind] / shares[kind] for kind in shares if kind in found)
        others = others if field == "network" else min(others, 1)  # A switch that does sums helps no other kind.
        changed = dataclasses.replace(
            link,
            latency=found["latency"],
            ramp=found["ramp"],
            efficiency=tuple((kind, found.get(kind, others * share)) for kind, share in shares.items()),
            by_group_size=tuple((size, found.get(size, share)) for size, share in link.by_group_size),
            two_nodes=found.get("two_nodes", link.two_nodes),
            two_nodes_ramp=found["ramp"] if has_tree else link.two_nodes_ramp,
        )
        if field == "network":
            return _with(start, field, dataclasses.replace(changed, startup=found["startup"]))
        return dataclasses.replace(start, link=changed, startup=found["startup"])

    least, guess, most = np.log(list(figures.values())).T
    guess = guess.clip(least, most)
    weights = [_WEIGHT_OF_LARGE if timing.bytes >= _LARGE else 1 for timing in timings]

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        return np.concatenate([weights * np.log(ratios(target(logarithms), timings)), _PULL * (logarithms - guess)])

    fitted = target(least_squares(residuals, guess, bounds=(least, most), loss="soft_l1", f_scale=0.1).x)
    return _with(fitted, field, _within_its_peak(getattr(fitted, field)))


def _free_figures(
    start: Target, field: str, timings: Sequence[Timing], runs: Sequence[Pattern]
) -> dict[str | int, tuple[float, float, float]]:
    """The least value of each figure that the timings can tell, a guess, and the most."""
    link: Link = getattr(start, field)
    shares, axis = _efficiencies(link), "network" if field == "network" else "node"
    quickest = min(timings, key=lambda timing: timing.seconds)
    startup = link.startup if field == "network" else start.startup
    startup += quickest.seconds - _pattern(start, quickest).latency if quickest.bytes < _SMALL else 0
    are_several = len({timing.devices for timing in timings}) > 1  # One size of group cannot tell a hop from the start.
    figures: dict[str | int, tuple[float, float, float]] = {
        "startup": (_LEAST, max(startup, 10 * _LEAST), _LONGEST),
        "latency": (_LEAST, max(link.latency, _LEAST), _LONGEST if are_several else link.latency + 2 * _LEAST),
        "ramp": (_LEAST / 1000, max(link.ramp, 10 * _LEAST), _LONGEST),
    }
    figures |= {t.kind: (1e-6, shares[t.kind] * _gain(start, axis, t), math.inf) for t in _largest(timings)}
    if are_several:  # The last size is the one that the others are held against.
        figures |= {size: (1e-6, share, _MOST_GAIN) for size, share in link.by_group_size[:-1]}
    trees = [run.is_of_two_nodes for run in runs if run.kind == "all_reduce"]
    if any(trees) and not all(trees):
        figures["two_nodes"] = 1, 1, _MOST_GAIN
    elif trees and all(trees) and (gain := figures["all_reduce"][1] / shares["all_reduce"]) > 1:
        figures["two_nodes"] = 1, gain, _MOST_GAIN  # What a ring through these ports cannot explain, the tree does.
        figures["all_reduce"] = *figures["all_reduce"][:2], shares["all_reduce"] * max(gain / _MOST_GAIN, 1)
    return figures


def _with(target: Target, field: str, link: Link) -> Target:
    changes: dict[str, Any] = {field: link}
    return dataclasses.replace(target, **changes)


def _within_its_peak(link: Link) -> Link:
    """Links that beat the base's peak have a higher one."""
    factor = max(1, *(share / (_MOST_GAIN if kind == "all_reduce" else 1) for kind, share in link.efficiency))
    shares = tuple((kind, share / factor) for kind, share in link.efficiency)
    return dataclasses.replace(link, bandwidth=link.bandwidth * factor, efficiency=shares)


def link_tables(start: Target, fitted: Target) -> dict[str, dict[str, Any]]:
    """The tables of a target's file that the fit has changed."""
    tables: dict[str, dict[str, Any]] = {}
    if fitted.link != start.link:
        tables["links"] = {"startup": fitted.startup, **_link_table(fitted.link)}
    if fitted.largest_slice != start.largest_slice:
        tables.setdefault("links", {})["shape"] = list(fitted.largest_slice)
    if (network := fitted.network) and network != start.network:
        own = {name: getattr(network, name) for name in ("startup", "two_nodes", "two_nodes_ramp")}
        tables["network"] = {name: figure for name, figure in own.items() if figure is not None} | _link_table(network)
    return tables


def _link_table(link: Link) -> dict[str, Any]:
    shares = {"efficiency": dict(link.efficiency), "by_group_size": dict(link.by_group_size)}
    figures = {"bandwidth": link.bandwidth, "latency": link.latency, "ramp": link.ramp}
    return figures | {name: table for name, table in shares.items() if table}
