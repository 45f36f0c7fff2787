"""Fits a target's `[compute]` to timed kernels, from a profile or from a table of single ops.

As for links in `fit.py`, it minimises relative errors, forgives outliers, and is pulled gently towards the target that
it starts from. A figure that none of the kernels depends on is left out.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from scipy.optimize import least_squares

from spmdsim.cost.events import Event, seconds_by
from spmdsim.cost.kernels.models import Load, heated, load_of
from spmdsim.cost.kernels.models.work import Work
from spmdsim.cost.targets import Target, merged
from spmdsim.cost.targets.compute import Compute

_PULL = 0.05
_SAMPLES_IN_A_PROFILE = 100  # How much a whole profile counts, against the pull.
_Path = tuple[str, ...]


class Sample(NamedTuple):
    """Something that took `seconds`, and how a target would `estimate` it."""

    estimate: Callable[[Target], float]
    seconds: float
    weight: float = 1.0


def samples_of(kernels: Sequence[tuple[Event, Work]], start: Target) -> list[Sample]:
    """One for each distinct piece of work in a profile, which counts for its share of the time."""
    load = load_of(start, ((work, event.runs) for event, work in kernels))
    alike: dict[Work, list[Event]] = defaultdict(list)
    for event, work in kernels:
        if work.family != Work.family:
            alike[work].append(event)
    totals = {work: sum(event.seconds * event.runs for event in events) for work, events in alike.items()}
    whole = sum(totals.values()) / _SAMPLES_IN_A_PROFILE
    return [
        Sample(partial(_seconds, work, load), total / sum(event.runs for event in alike[work]), total / whole)
        for work, total in totals.items()
    ]


def _seconds(work: Work, load: Load, chip: Target) -> float:
    return work.seconds(heated(chip, load))


def families_of(kernels: Sequence[tuple[Event, Work]]) -> list[str]:
    """Those that take enough of the time to have been fitted."""
    seconds = seconds_by((event for event, _ in kernels), "family")
    least = sum(seconds.values()) / _SAMPLES_IN_A_PROFILE
    return [family for family, total in seconds.items() if total >= least and family != Work.family]


def fit_compute(start: Target, samples: Sequence[Sample], only: Callable[[str], bool] = bool) -> dict[str, Any]:
    """The table of the figures that the samples bear on, or `only` of those whose names pass a test."""
    figures = dict(_leaves(msgspec.to_builtins(start.compute)))
    before = ratios(start, samples)
    bearing = {
        path: ratios(with_compute(start, _table({path: 0.7 * value})), samples) != before
        for path, value in figures.items()
        if isinstance(value, float) and value and only(path[0])
    }
    paths = [path for path, rows in bearing.items() if rows.any()]
    if not paths:
        return {}
    first = np.log([figures[path] for path in paths])
    weights = np.sqrt([sample.weight for sample in samples])
    highest = [0 if any(name.endswith(("efficiency", "duty")) for name in path) else np.inf for path in paths]

    def table(logarithms: np.ndarray) -> dict[str, Any]:
        return _table(dict(zip(paths, np.exp(logarithms).tolist())))

    def errors(logarithms: np.ndarray) -> np.ndarray:
        misses = np.log(ratios(with_compute(start, table(logarithms)), samples))
        forgiven = misses / (1 + (misses / 0.05) ** 2) ** 0.25  # Its square grows only as the miss does.
        return np.concatenate([weights * forgiven, _PULL * (logarithms - first)])

    sparsity = np.vstack([np.column_stack([bearing[path] for path in paths]), np.eye(len(paths))])
    bounds = first - 6, np.maximum(np.minimum(first + 6, highest), first + 1e-9)
    sparse = sparsity if len(paths) > 1 else None  # SciPy's sparse solver needs two unknowns.
    return table(least_squares(errors, first, bounds=bounds, jac_sparsity=sparse, ftol=1e-5, max_nfev=60).x)


def with_compute(target: Target, figures: Mapping[str, Any]) -> Target:
    compute = msgspec.convert(merged(msgspec.to_builtins(target.compute), figures), Compute)
    return dataclasses.replace(target, compute=compute)


def ratios(target: Target, samples: Sequence[Sample]) -> np.ndarray:
    """Estimated over measured time."""
    return np.array([max(sample.estimate(target), 1e-12) / sample.seconds for sample in samples])


def mean_error(target: Target, samples: Sequence[Sample]) -> float:
    return float(np.average(abs(ratios(target, samples) - 1), weights=[sample.weight for sample in samples]))


def _leaves(table: Mapping[str, Any], path: _Path = ()) -> Iterator[tuple[_Path, float]]:
    for name, value in table.items():
        yield from _leaves(value, (*path, name)) if isinstance(value, dict) else [((*path, name), value)]


def _table(leaves: Mapping[_Path, float]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for (*folders, name), value in leaves.items():
        inner = table
        for folder in folders:
            inner = inner.setdefault(folder, {})
        inner[name] = value
    return table
