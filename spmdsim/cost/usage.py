"""The step and the peak of an estimate, in the form that `diff` and snapshots compare."""

from __future__ import annotations

from spmdsim.analysis.names import fold_numbers
from spmdsim.analysis.usage import Amount, Part, Usage, estimated_for
from spmdsim.cost.estimate import Cost
from spmdsim.cost.events import Event
from spmdsim.cost.memory import LiveValue, Memory

_WAITING = {"links": "communication", "host": "offloading"}


def usage_of(cost: Cost) -> Usage:
    name, basis = cost.target.name, estimated_for(cost.target.label)
    step = Amount.of(cost.step_seconds, basis, map(_time, cost.schedule.events))
    return Usage(step, peak_of(cost.memory, basis), name)


def peak_of(memory: Memory, basis: str = "as estimated") -> Amount:
    return Amount.of(memory.peak, basis, map(_bytes, memory.largest))


def _time(event: Event) -> Part:
    """Only that part of a transfer counts for which computation waits."""
    return Part(event.line, _WAITING.get(event.stream, event.dtype or "other"), event.delay)


def _bytes(live: LiveValue) -> Part:
    place = f"argument {fold_numbers(live.name)}" if live.kind == "argument" else live.line or live.name
    return Part(place, live.type.partition("[")[0], live.bytes)
