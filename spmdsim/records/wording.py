"""The words for a collective that every table, picture and explanation shares."""

from __future__ import annotations

from collections.abc import Sequence

from spmdsim.records.collective import Collective
from spmdsim.sharding.notation import format_axes


def action(c: Collective) -> str:
    """`all_gather over (x,y)`, or just the kind if it crosses no named axis."""
    return f"{c.kind} over {format_axes(c.axes)}" if c.axes else c.kind


def format_runs(listed: Sequence[Collective]) -> str:
    """`1,024` in all, or `32+` if a loop's length is unknown."""
    more = "+" if any(c.count is None for c in listed) else ""
    return f"{sum(c.runs for c in listed):,}{more}"
