"""Charts of memory over the program, and of time over the number of devices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from spmdsim.cost.estimate import Cost
from spmdsim.cost.memory import Memory
from spmdsim.records.collective import KINDS
from spmdsim.records.units import format_bytes, format_seconds
from spmdsim.report.pictures.canvas import byte_unit, chart
from spmdsim.report.pictures.diagram import SMALL, shorten
from spmdsim.report.pictures.palette import COLOURS, COMMUNICATION, COMPUTE, INK, MUTED, RULE, WASH, tint
from spmdsim.sharding.arithmetic import ceil_div

_MOST_POINTS = 1500
_SERIES = [COLOURS[i] for i in (4, 5, 2, 6, 1, 0, 8, 11)]
_MARKERS = "osD^vP*X"


def memory(ax: Axes, used: Memory, limit: tuple[str, float] | None = None) -> Axes:
    """`limit` is a chip's name and memory. It is drawn only if it is near enough to matter."""
    live = np.array([used.argument_bytes, *(size for _, size in used.timeline)], float)
    if used.peak > live.max():
        live = np.append(live, used.peak)
    near = limit if limit and limit[1] < 4 * used.peak else None
    top = max(used.peak, near[1] if near else 0, 1)
    unit, scale = byte_unit(top)
    title = f"Memory on one device: an estimated {format_bytes(used.peak)} at the peak"
    chart(ax, title, "kernels, in running order", unit, (7.5, 4.0))
    # A long program is drawn in runs, each at its highest, so that no spike is lost.
    starts = np.arange(0, len(live), ceil_div(len(live), _MOST_POINTS))
    edges, heights = np.append(starts, len(live)) - 0.5, np.maximum.reduceat(live, starts) / scale
    ax.stairs(heights, edges, fill=True, color=tint(COMPUTE, 0.25))
    ax.stairs(heights, edges, color=COMPUTE, lw=1.2, baseline=None)
    ax.axhline(used.argument_bytes / scale, color=MUTED, lw=0.8, ls="--", label="arguments")
    if near:
        ax.axhline(near[1] / scale, color=INK, lw=1, label=f"{shorten(near[0], 30)} gives {format_bytes(near[1])}")
    moves = [i for i, (op, _) in enumerate(used.timeline, start=1) if op.name in KINDS]
    if 0 < len(moves) <= 60:
        ax.plot(moves, live[moves] / scale, "D", color=COMMUNICATION, ms=4, label="collective")
    ax.plot(live.argmax(), live.max() / scale, "o", mfc="none", mec=INK, ms=10, label="peak")
    ax.set(xlim=(-0.5, len(live) - 0.5), ylim=(0, top / scale * 1.45))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(loc="upper right", fontsize=SMALL, frameon=False, labelcolor=MUTED)
    ax.text(0.015, 0.98, _largest(used), transform=ax.transAxes, va="top", size=SMALL, color=MUTED, parse_math=False)
    return ax


def _largest(used: Memory) -> str:
    sizes: Counter[str] = Counter()
    for live in used.largest:
        sizes[live.type] += live.bytes
    lines = ["Largest at the peak"]
    for kind, size in sizes.most_common(3):
        same = [live for live in used.largest if live.type == kind]
        names = shorten(", ".join(dict.fromkeys(live.name for live in same[:3])), 36) + (", …" if len(same) > 3 else "")
        lines.append(f"{format_bytes(size)}: {f'{len(same)} × ' * (len(same) > 1)}{kind} ({names})")
    return "\n".join(lines)


def scaling(ax: Axes, series: Mapping[str, Sequence[tuple[int, Cost]]]) -> Axes:
    """Each series is (devices, cost) pairs. A lone one is split into its computation and communication."""
    costs = [cost for points in series.values() for _, cost in points]
    chart(ax, f"Estimated time of one step on {shorten(costs[0].target.label, 45)}", "devices", "")
    for i, (name, points) in enumerate(series.items()):
        devices, steps = zip(*sorted(points, key=lambda point: point[0]))
        colour = _SERIES[i % len(_SERIES)] if len(series) > 1 else INK
        style: dict[str, Any] = {"color": colour, "marker": _MARKERS[i % len(_MARKERS)], "ms": 4.5}
        ax.plot(devices, [cost.step_seconds for cost in steps], label=shorten(name, 30), **style)
        low, high = [cost.seconds_overlapped for cost in steps], [cost.seconds for cost in steps]
        ax.fill_between(devices, low, high, color=colour, alpha=0.14, lw=0)
        full = [(count, cost.step_seconds) for count, cost in zip(devices, steps) if not cost.fits]
        ax.plot(*zip(*full), "x", color=INK, ms=10, mew=1)
        if len(series) == 1:
            ax.plot(devices, [cost.compute_seconds for cost in steps], "--", color=COMPUTE, label="computation")
            talking = [cost.communication_seconds or np.nan for cost in steps]
            ax.plot(devices, talking, ":", color=COMMUNICATION, lw=2, label="communication")
    _scales(ax, sorted({count for points in series.values() for count, _ in points}), costs)
    extra: list[Patch | Line2D] = [Patch(color=RULE, label="from full overlap to none")]
    if not all(cost.fits for cost in costs):
        extra.append(Line2D([], [], marker="x", ls="", color=INK, ms=8, label="out of memory"))
    handles = [*ax.get_legend_handles_labels()[0], *extra]
    legend = ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), fontsize=SMALL, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return ax


def _scales(ax: Axes, counts: Sequence[int], costs: Sequence[Cost]) -> None:
    """Devices and seconds on logarithmic axes, with ticks that suit their range."""
    ax.set_xscale("log", base=2)
    ticks = counts[:: ceil_div(len(counts), 12)]
    ax.set_xticks(ticks, labels=[f"{n:,}" for n in ticks])
    if any(cost.seconds for cost in costs):
        ax.set_yscale("log")
        low_end, high_end = ax.get_ylim()
        if high_end > 3 * low_end:
            ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high_end < 1000 * low_end else (1,)))
        else:
            ax.yaxis.set_major_locator(MaxNLocator(5))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_seconds(seconds)))
    ax.yaxis.set_minor_formatter(NullFormatter())
    ax.minorticks_off()
    ax.grid(axis="y", color=WASH)
