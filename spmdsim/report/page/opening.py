"""The data of the view that the report opens with: the answer, the dearest lines, and what it is set beside."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from spmdsim.analysis.diff import Decisions, changes
from spmdsim.cost.estimate import Cost
from spmdsim.cost.events import Event, line_of
from spmdsim.cost.usage import usage_of
from spmdsim.errors import InputError
from spmdsim.ir import Op
from spmdsim.records.finding import Findings
from spmdsim.records.units import format_bytes, format_seconds
from spmdsim.report import diffs, overview
from spmdsim.report.page.places import Places

_MEASURED_LINES = 12


@runtime_checkable
class Profile(Protocol):
    """What `spmdsim.read_profile` returns."""

    name: str
    platform: str
    chip: str
    step_seconds: float
    kernels: tuple[Event, ...]


def answer(cost: Cost, found: Findings, numbers: Mapping[Op, int], places: Places) -> dict[str, Any]:
    """A line is (place, where, what, computing, waiting, collectives). `numbers` are the collectives'."""
    best = overview.best(cost, found)
    lines = [
        (
            places.number(line.sources[0]),
            line.where,
            line.what,
            line.computing,
            line.waiting,
            [numbers[c._op] for c in sorted(line.collectives, key=cost.exposed_of, reverse=True)],
        )
        for line in overview.dearest_lines(cost, places.skip)
    ]
    return {
        "facts": overview.facts(cost, found),
        "best": best and found.index(best),
        "lines": lines,
        "needs": found.needs,
    }


def comparison(before: Cost, after: Cost) -> dict[str, Any]:
    """A row of `totals` is (name, before, after, the change as a share)."""
    sides = (dataclasses.replace(Decisions.predicted(c._finished), usage=usage_of(c)) for c in (before, after))
    figures = {
        "Step": ("step_seconds", format_seconds),
        "Computation": ("compute_seconds", format_seconds),
        "Waiting": ("exposed_seconds", format_seconds),
        "Peak memory": ("peak_memory", format_bytes),
        "Sent by each device": ("bytes_sent", format_bytes),
    }
    totals = []
    for name, (figure, spell) in figures.items():
        old, new = getattr(before, figure), getattr(after, figure)
        totals.append((name, spell(old), spell(new), new / old - 1 if old else None))
    return {"totals": totals, "details": diffs.changed(changes(*sides))}


def measured(profile: Profile, cost: Cost, places: Places) -> dict[str, Any]:
    """A line is (place, where, measured, estimated), the largest difference first. Collectives count in full."""
    if not isinstance(profile, Profile):
        raise InputError(f"profile= is a {type(profile).__name__}. Give it what spmdsim.read_profile(folder) returns.")
    if profile.platform != cost.target.platform:
        raise InputError(
            f"The profile is from a {profile.platform.upper()}, and the estimate is for {cost.target.name}. "
            "Name the accelerator that it ran on as the target."
        )
    seconds: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for side, events in enumerate((profile.kernels, cost.schedule.events)):
        for event in events:
            seconds[line_of(event.source.skipping(places.skip))][side] += event.seconds * event.runs
    sources = {line_of(e.source.skipping(places.skip)): e.source for e in cost.schedule.events if e.source.stack}
    ranked = sorted(seconds, key=lambda line: -abs(seconds[line][0] - seconds[line][1]))[:_MEASURED_LINES]
    return {
        "about": f"{profile.name} took {format_seconds(profile.step_seconds)} a step on {profile.chip}. "
        f"The estimate for {cost.target.name} is {format_seconds(cost.step_seconds)}.",
        "lines": [
            (places.number(sources[line]) if line in sources else None, line or "no known line", *seconds[line])
            for line in ranked
        ],
    }
