"""The estimated schedule of a step: a row for each stream, with the communication that is waited for marked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter

from spmdsim.cost.estimate import Cost
from spmdsim.cost.events import Event
from spmdsim.cost.schedule import Schedule
from spmdsim.records.units import format_seconds
from spmdsim.report.pictures.canvas import chart
from spmdsim.report.pictures.diagram import SMALL, shorten
from spmdsim.report.pictures.palette import COMMUNICATION, COMPUTE, MUTED, tint

_Span = tuple[float, float]
_MOST_SPANS = 200_000
_HIDDEN = tint(COMMUNICATION, 0.35)


def draw(ax: Axes, cost: Cost) -> Axes:
    schedule, waiting = cost.schedule, format_seconds(cost.exposed_seconds)
    title = f"An estimated {format_seconds(cost.step_seconds)} on {shorten(cost.target.label, 45)}, {waiting} exposed"
    streams = [stream for stream, busy in schedule.busy.items() if busy or stream != "host"]
    repeats = sum(event.runs for event in schedule.events) <= _MOST_SPANS
    chart(ax, title, "time" if repeats else "time; only the first iteration of a loop is drawn", "", (8.5, 2.4))
    spans: dict[str, list[_Span]] = {stream: [] for stream in schedule.busy}
    for event in schedule.events:
        starts = _starts(event, schedule) if repeats else [event.start]
        spans[event.stream] += [(start, event.lasts) for start in starts]
    edges = [(0.0, 0.0), *sorted(spans["compute"]), (schedule.step_seconds, 0.0)]
    idle = [(sum(before), start - sum(before)) for before, (start, _) in pairwise(edges)]
    for row, stream in enumerate(streams):
        band = row - 0.35, 0.7
        ax.broken_barh(spans[stream], band, color=COMPUTE if stream == "compute" else _HIDDEN, lw=0, snap=False)
        if stream != "compute":
            ax.broken_barh(list(_shared(spans[stream], idle)), band, color=COMMUNICATION, lw=0, snap=False)
    ax.set_yticks(range(len(streams)), streams)
    ax.set(xlim=(0, schedule.step_seconds or 1e-6), ylim=(len(streams) - 0.5, -0.5))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_seconds(seconds)))
    keys = [Patch(color=_HIDDEN, label="overlapped"), Patch(color=COMMUNICATION, label="waited for")]
    ax.legend(handles=keys, loc="upper left", bbox_to_anchor=(1, 1), fontsize=SMALL, frameon=False, labelcolor=MUTED)
    return ax


def _starts(event: Event, schedule: Schedule) -> list[float]:
    """One for each iteration of the loops around it."""
    starts = [event.start]
    for loop in schedule.loops:
        is_inside = loop.start * (1 - 1e-12) <= event.start < loop.start + loop.seconds
        if is_inside and event.runs >= len(starts) * loop.iterations:
            starts = [start + i * loop.seconds for i in range(loop.iterations) for start in starts]
    return starts


def _shared(ours: Sequence[_Span], theirs: Sequence[_Span]) -> Iterator[_Span]:
    """The times that are in both, each as its start and its length."""
    a, b = sorted(ours, reverse=True), sorted(theirs, reverse=True)
    while a and b:
        start, end = max(a[-1][0], b[-1][0]), min(sum(a[-1]), sum(b[-1]))
        if start < end * (1 - 1e-9):
            yield start, end - start
        (a if sum(a[-1]) == end else b).pop()
