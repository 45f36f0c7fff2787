"""Which results come back as the next call's arguments: weights, an optimizer's moments, a cache.

    w = w - 0.1 * gradient             the result is made from the argument w, element by element
    cache = cache.at[:, t].set(k)      the result is the argument, but for a part

A module does not say what its caller does, so a result counts as the next value of the nearest argument of its type
from which it is made by such steps alone, or of one further off whose path is more like its own. A gradient
never counts.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from spmdsim._util.positions import first_positions
from spmdsim.analysis.names import argument_names, result_names
from spmdsim.compiler.prediction import Prediction
from spmdsim.compiler.remembered import remembered
from spmdsim.cost.kernels.accesses import UPDATES
from spmdsim.ir import Value
from spmdsim.ir.dataflow import handed_over
from spmdsim.ir.ops import POINTWISE
from spmdsim.search.paths import keys_of

_VIEWS = frozenset({"sdy.reshard", "reshape", "transpose", "dynamic_slice", "broadcast_in_dim"})
_FURTHEST = 48


class State(NamedTuple):
    """It `is_written_in_part` if a slice of the argument is updated on the way."""

    argument: int
    is_written_in_part: bool


@remembered
def state_of(prediction: Prediction) -> dict[int, State]:
    """By the position of the result."""
    body = prediction.annotated.module.main.body
    handed, unclaimed = handed_over(body.walk()), first_positions(body.args)
    arguments, results, found = argument_names(prediction), result_names(prediction), {}
    for index, result in enumerate(body.returns):
        if not result.shape or (result.op and result.op.loc.source.phase == "backward"):
            continue
        reached = _made_from(result, handed)
        likely = [
            (value, is_written) for value, is_written in reached if value in unclaimed and value.type is result.type
        ]
        if likely:
            named = _words(results[index])
            value, is_written = max(likely, key=lambda each: len(named & _words(arguments[unclaimed[each[0]]])))
            found[index] = State(unclaimed.pop(value), is_written)
    return found


def _words(path: str) -> set[str]:
    """Its keys, but for the first and for numbers."""
    return {key for key in keys_of(path)[1:] if not key.isdigit()}


def _made_from(result: Value, handed: Mapping[Value, Sequence[Value]]) -> Iterator[tuple[Value, bool]]:
    """Nearest first. A scan takes a row of a cache, updates that, and stacks it again."""
    pending, seen = [(result, False)], {result}
    for value, is_written in pending:
        yield value, is_written
        op, sources = value.op, handed.get(value, ())
        if op and op.name in UPDATES:
            sources, is_written = (op.operands[0], op.operands[1 if op.name == "dynamic_update_slice" else -1]), True
        elif op and op.name in POINTWISE:
            sources = op.operands
        elif op and op.name in _VIEWS:
            sources = op.operands[:1]
        for source in sources if len(pending) < _FURTHEST else ():
            if source.shape and source not in seen:
                seen.add(source)
                pending.append((source, is_written))
