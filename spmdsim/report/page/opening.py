"""The data of the view that the report opens with: the answer, the dearest lines, and what it is set beside."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from spmdsim.analysis.diff import Decisions, changes
from spmdsim.cost.estimate import Cost
from spmdsim.cost.usage import usage_of
from spmdsim.ir import Op
from spmdsim.records.finding import Findings
from spmdsim.records.units import format_bytes, format_seconds
from spmdsim.report import diffs, overview
from spmdsim.report.page.places import Places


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
    return {"facts": overview.facts(cost, found), "best": best and found.index(best), "lines": lines}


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
