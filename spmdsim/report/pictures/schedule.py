"""The estimated schedule of a step: a row for each stream, with the communication that is waited for marked."""

from __future__ import annotations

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

_MOST_SPANS = 200_000
_HIDDEN = tint(COMMUNICATION, 0.35)


def draw(ax: Axes, cost: Cost) -> Axes:
    schedule, waiting = cost.schedule, format_seconds(cost.exposed_seconds)
    title = f"An estimated {format_seconds(cost.step_seconds)} on {shorten(cost.target.name, 30)}, {waiting} exposed"
    streams = [stream for stream, busy in schedule.busy.items() if busy or stream != "host"]
    repeats = sum(event.runs for event in schedule.events) <= _MOST_SPANS
    chart(ax, title, "time" if repeats else "time; only the first iteration of a loop is drawn", "", (8.5, 2.4))
    for row, stream in enumerate(streams):
        events = [event for event in schedule.events if event.stream == stream]
        runs = [(e, start) for e in events for start in (_starts(e, schedule) if repeats else [e.start])]
        band, colour = (row - 0.35, 0.7), COMPUTE if stream == "compute" else _HIDDEN
        ax.broken_barh([(start, e.seconds) for e, start in runs], band, color=colour, lw=0, snap=False)
        waits = [(start + e.seconds, -min(e.exposed, e.seconds)) for e, start in runs if e.exposed]
        ax.broken_barh(waits, band, color=COMMUNICATION, lw=0, snap=False)
    ax.set_yticks(range(len(streams)), streams)
    ax.set(xlim=(0, schedule.seconds or 1e-6), ylim=(len(streams) - 0.5, -0.5))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_seconds(seconds)))
    keys = [Patch(color=_HIDDEN, label="hidden"), Patch(color=COMMUNICATION, label="exposed")]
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
