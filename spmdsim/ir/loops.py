"""How often a loop runs, where that can be read off the program.

`scan` and `fori_loop` both lower to a counter that starts at a constant, is compared with a constant, and moves by a
constant. Equinox's loops test two such counters. Anything else has an unknown length.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from spmdsim.ir import Op, Value
from spmdsim.ir.evaluate import Scalars
from spmdsim.sharding.arithmetic import ceil_div

_COPIES = frozenset({"convert", "reshape", "broadcast_in_dim", "capture", "sdy.reshard", "sdy.sharding_constraint"})
_MIRRORED = {"LT": "GT", "GT": "LT", "LE": "GE", "GE": "LE", "NE": "NE"}


class Counter(NamedTuple):
    """The place of the carry by which a loop counts, and the numbers that it goes through."""

    carry: int
    start: int
    step: int
    trips: int | None


def trip_count(loop: Op) -> int | None:
    """The number of times that a `while` runs its body, or None if it depends on the data."""
    return counter.trips if (counter := counting(loop)) else None


def counter_of(loop: Op) -> Value | None:
    """The argument of the body that goes 0, 1, 2, ..."""
    counter = counting(loop)
    return loop.regions[1].args[counter.carry] if counter and (counter.start, counter.step) == (0, 1) else None


def counting(loop: Op) -> Counter | None:
    return _counter_in(loop, _source(loop.regions[0].returns[0]).op)


def _counter_in(loop: Op, test: Op | None) -> Counter | None:
    """Of several counters that must all go on, it is the one that stops first."""
    condition, body = loop.regions
    if test is not None and test.name == "and":
        a, b = (_counter_in(loop, _source(each).op) for each in test.operands)
        if a is None or b is None or a.trips is None or b.trips is None:
            return None
        return a if a.trips <= b.trips else b
    if test is None or test.name != "compare" or test.attrs.comparison_direction not in _MIRRORED:
        return None
    scalars = Scalars(given=partial(_unchanged_start, loop))
    (left, right), direction = test.operands, test.attrs.comparison_direction
    for counter, bound, relation in (left, right, direction), (right, left, _MIRRORED[direction]):
        if _source(counter) in condition.args:
            i = condition.args.index(_source(counter))
            start, stop = scalars.constant(loop.operands[i]), scalars.constant(bound)
            step = _step(body.args[i], body.returns[i], scalars)
            if start is not None and stop is not None and step:
                return Counter(i, start, step, trips_while(start - stop, relation, step))
    return None


def _unchanged_start(loop: Op, value: Value) -> Value | None:
    """For an argument of either region, its first value, if the body hands it on as it is."""
    body = loop.regions[1]
    for region in loop.regions if value.op is None else ():
        if value in region.args:
            i = region.args.index(value)
            return loop.operands[i] if _source(body.returns[i]) is body.args[i] else None
    return None


def trips_while(gap: int, direction: str | None, step: int) -> int | None:
    """How many of `gap`, `gap + step`, ... compare with zero in this direction, before one fails. None if all do."""
    if direction == "NE":
        trips, left_over = divmod(-gap, step) if step else (0, gap)
        return trips if trips >= 0 and not left_over else None
    if direction not in ("LT", "LE", "GT", "GE"):
        return None
    if direction in ("GT", "GE"):
        gap, step = -gap, -step
    if direction in ("LE", "GE"):
        gap -= 1
    if gap >= 0:
        return 0
    return ceil_div(-gap, step) if step > 0 else None


def _step(before: Value, after: Value, scalars: Scalars) -> int | None:
    op = _source(after).op
    if op is None or op.name not in ("add", "subtract"):
        return None
    for counter, amount in [op.operands, op.operands[::-1]][: 1 + (op.name == "add")]:
        if _source(counter) is before and (step := scalars.constant(amount)) is not None:
            return step if op.name == "add" else -step
    return None


def _source(value: Value) -> Value:
    while (
        value.op is not None and value.op.name in _COPIES and value.op.operands[0].type.dtype[0] == value.type.dtype[0]
    ):
        value = value.op.operands[0]
    return value
