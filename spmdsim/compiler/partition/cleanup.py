"""The user's collectives share one channel, so two `psum`s of the same value become one.

The partitioner's own are not merged: two identical dots keep two all-reduces, since XLA gives each a channel.

XLA: the "spmd-cleanup" passes at the end of SpmdPartitioner::Run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir import Op, Value
from spmdsim.ir.ops import CONTROL_FLOW
from spmdsim.ir.twins import meaning
from spmdsim.records.reason import WRITTEN_BY_USER


def merge_repeated_collectives(ops: Sequence[Op], results: Sequence[Sharded]) -> None:
    """Where the user's collective repeats an earlier one of its block, has `ops` and `results` read that one."""
    earlier: dict[Value, Value] = {}
    _merge(ops, earlier)
    for result in results:
        result.value = earlier.get(result.value, result.value)


def _merge(ops: Sequence[Op], earlier: dict[Value, Value]) -> None:
    lookalikes = Counter((op.name, op.results[0].type) for op in ops if _is_users(op))
    if any(count > 1 for count in lookalikes.values()):
        equal = _equal_values(ops)
        earlier.update((value, equal[value]) for op in ops if _is_users(op) for value in op.results if value in equal)
    for op in ops:
        if earlier:
            op.operands = [earlier.get(value, value) for value in op.operands]
        for region in op.regions if op.name in CONTROL_FLOW else ():
            _merge(region.ops, earlier)
            region.returns = [earlier.get(value, value) for value in region.returns]


def _equal_values(ops: Sequence[Op]) -> dict[Value, Value]:
    """For each value that is computed as an earlier one is, that one."""
    equal: dict[Value, Value] = {}
    first: dict[object, Op] = {}
    for op in ops:
        twin = first.setdefault(meaning(op, [equal.get(value, value) for value in op.operands]), op)
        if twin is not op:
            equal.update(zip(op.results, twin.results))
    return equal


def _is_users(op: Op) -> bool:
    return op.why is not None and op.why.rule == WRITTEN_BY_USER and bool(op.results)
