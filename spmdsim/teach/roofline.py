"""A line's time on a target: the textbook's ideal, with its arithmetic written out, beside spmdsim's estimate.

In the ideal, everything runs at its peak rate, starts at once, and overlaps with everything else.

    a multiply      the longer of   FLOPs / peak FLOP/s                       and   bytes read and written / bandwidth
    a collective    the longer of   bytes on its busiest link / bandwidth     and   hops × latency
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from spmdsim.cost.durations import largest_array, pattern_of
from spmdsim.cost.estimate import Cost
from spmdsim.cost.timing import Span, pattern
from spmdsim.cost.topology import Placement
from spmdsim.ir.types import mlir_dtype
from spmdsim.records.collective import Collective
from spmdsim.records.columns import aligned
from spmdsim.records.units import counted, format_bytes, format_flops, format_seconds
from spmdsim.sharding.groups import Groups
from spmdsim.sharding.mesh import Mesh
from spmdsim.teach.notation.products import widest
from spmdsim.teach.notation.terms import DTYPES
from spmdsim.teach.steps import SLICE, Step

_ROUNDS = {"all_gather": 1, "reduce_scatter": 1, "all_reduce": 2}
_SURPRISES = {
    "memory": "Some of the computation waits for the chip's memory, not for its arithmetic.",
    "latency": "Some of the communication is so small that its hops count, not its bytes.",
}


class Limit(NamedTuple):
    """One thing that a step must wait for, and how its time is worked out."""

    name: str
    working: str
    seconds: float


class Times(NamedTuple):
    computation: float
    communication: float
    step: float

    @property
    def bound(self) -> str:
        return "communication" if self.communication > self.computation else "computation"


def estimated(cost: Cost) -> Times:
    return Times(cost.compute_seconds, cost.communication_seconds, cost.step_seconds)


def ideal(steps: Sequence[Step], placement: Placement) -> Times:
    computing = sum(ideal_seconds(step, placement) for step in steps if not step.collective)
    talking = sum(ideal_seconds(step, placement) for step in steps if step.collective)
    return Times(computing, talking, max(computing, talking))


def ideal_seconds(step: Step, placement: Placement) -> float:
    return max((limit.seconds for limit in _limits(step, placement)), default=0.0)


def _limits(step: Step, placement: Placement) -> Iterator[Limit]:
    target = placement.target
    if c := step.collective:
        used, size = pattern_of(c, placement), largest_array(c)
        axis, load = max(used.busiest.items(), key=lambda item: item[1] / item[0].link.bandwidth)
        carried = f"{Fraction(load).limit_denominator(1 << 16)} × {format_bytes(size)} on the busiest link"
        yield Limit("bandwidth", f"{carried} ÷ {_rate(axis.link.bandwidth)}", load * size / axis.link.bandwidth)
        hops = [(count, along.link.latency) for along, count in used.hops_along.items() if count]
        waits = {latency: sum(count for count, same in hops if same == latency) for _, latency in hops}
        working = " + ".join(f"{counted(count, 'hop')} × {format_seconds(each)}" for each, count in waits.items())
        yield Limit("latency", working, sum(count * each for each, count in waits.items()))
    elif step.action != SLICE:
        if step.flops:
            rate = target.matmul_rate(mlir_dtype(DTYPES[widest({shard.dtype for shard in step.operands})]))
            yield Limit("arithmetic", f"{format_flops(step.flops)} ÷ {format_flops(rate)}/s", step.flops / rate)
        size = sum(shard.bytes for shard in (*step.operands, step.result))
        moved = f"{format_bytes(size)} read and written ÷ {_rate(target.memory_bandwidth)}"
        yield Limit("memory", moved, size / target.memory_bandwidth)


def _rate(bytes_a_second: float) -> str:
    return f"{bytes_a_second / 1e9:,.4g} GB/s"


def report(cost: Cost, mesh: Mapping[str, int], textbook: Sequence[Step], xla: Sequence[Step] | None) -> Iterator[str]:
    """`xla` has the compiler's steps where they are not the textbook's. The estimate is always of the compiler's."""
    placement = cost.placement
    yield f"On {topology(placement, mesh)}:"
    columns = {"textbook ideal": ideal(textbook, placement)}
    if xla is not None:
        columns["XLA's steps, ideal"] = ideal(xla, placement)
    columns["our estimate"] = estimated(cost)
    rows = [(name, *(format_seconds(times[i]) for times in columns.values())) for i, name in enumerate(Times._fields)]
    yield from (f"  {row}" for row in aligned([("", *columns), *rows], "<>>>"))
    in_theory, in_practice = columns["textbook ideal"].bound, columns["our estimate"].bound
    if in_theory == in_practice:
        yield f"  The step is bound by {in_theory}."
    else:
        yield f"  In the textbook the step is bound by {in_theory}, and in our estimate by {in_practice}."
    longest = [max(limits, key=lambda limit: limit.seconds) for s in textbook if (limits := [*_limits(s, placement)])]
    for slow in dict.fromkeys(limit.name for limit in longest if limit.name in _SURPRISES):
        yield f"  {_SURPRISES[slow]}"
    yield "  The ideal has peak rates and full overlap. The estimate adds start-up times, takes the share of each"
    yield "  peak that is really reached, and lets nothing start before its operands are there."
    yield ""
    yield "How the textbook's ideal is worked out. Each operation takes the longer of its two times:"
    yield from (f"  {row}" for row in aligned(list(_workings(textbook, placement)), gap=2))


def _workings(steps: Sequence[Step], placement: Placement) -> Iterator[tuple[str, str, str]]:
    for number, step in enumerate(steps, start=1):
        for i, limit in enumerate(_limits(step, placement)):
            title = "" if i else f"{number}. {step.action}"
            yield title, limit.name, f"{limit.working} = {format_seconds(limit.seconds)}"
        if step.collective and (seconds := _on_rings(step.collective, placement)):
            yield "", "", f"(if the lines were closed into rings, the bytes would take {format_seconds(seconds)})"


def _on_rings(c: Collective, placement: Placement) -> float | None:
    """The textbook's short formula, `V / 2w` shared among the axes, where the machine lacks the rings for it."""
    spans = pattern_of(c, placement).spans
    if c.kind not in _ROUNDS or not spans or any(span.axis.wiring != "line" for span in spans):
        return None
    return _ROUNDS[c.kind] * largest_array(c) / sum(2 * span.axis.link.bandwidth / span.stride for span in spans)


def topology(placement: Placement, sizes: Mapping[str, int]) -> str:
    """The machine, and what each mesh axis is in it, as in `tpu-v5e (4x8), where x is a line of 8`."""
    mesh, parts = Mesh(dict(sizes)), []
    for name, axis in mesh.axes.items():
        if axis.size > 1:
            spans = pattern("all_gather", Groups.along(mesh, [axis]).rows, placement).spans
            parts.append(f"{name} is {' by '.join(map(_wiring, spans)) if spans else 'scattered over the machine'}")
    shape = "x".join(map(str, placement.slice_shape))
    units = counted(placement.slices, "node" if placement.target.kind == "switch" else "slice")
    return f"{placement.target.name} ({units} of {shape})" + (f", where {', '.join(parts)}" if parts else "")


def _wiring(span: Span) -> str:
    if span.axis.wiring == "switch":
        return f"{span.members} across the network" if span.number == 0 else f"{span.members} on a switch"
    return f"a {'ring' if span.closed else 'line'} of {span.members}"
