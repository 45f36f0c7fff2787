"""Removing the ops that nothing needs, which decides what collectives survive.

A strategy that gives up halfway leaves its ops behind, and so does a reshard that a later one short-cuts. Equal
collectives that are both needed are not merged: two identical dots keep two all-reduces, since XLA gives each a
channel of its own. Those that the user writes share one channel, so two `psum`s of the same value do become one.

XLA: the "spmd-cleanup" passes at the end of SpmdPartitioner::Run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.ops import CONTROL_FLOW, EFFECTS
from spmdsim.records.reason import WRITTEN_BY_USER

_COMMUTATIVE = frozenset({"add", "multiply", "maximum", "minimum", "and", "or", "xor"})


def clean_up(body: Block) -> None:
    """Keeps only the ops that lead to a result or have an effect."""
    _sweep(body, set())


def _sweep(block: Block, live: set[Value]) -> None:
    live.update(block.returns)
    kept = []
    for op in reversed(block.ops):
        if live.isdisjoint(op.results) and not has_effect(op):
            continue
        kept.append(op)
        live.update(op.operands)
        if op.name in CONTROL_FLOW:  # Other ops share their regions with the annotated module.
            for region in op.regions:
                _sweep(region, live)
    block.ops = kept[::-1]


def has_effect(op: Op) -> bool:
    """Whether an op does more than compute its results."""
    if op.name in CONTROL_FLOW:
        return any(has_effect(inner) for region in op.regions for inner in region.ops)
    return op.name in EFFECTS or bool(op.attrs.get("has_side_effect"))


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
        if op.name in CONTROL_FLOW or has_effect(op) or ("channel_handle" in op.attrs and not _is_users(op)):
            continue
        operands = [equal.get(value, value) for value in op.operands]
        inputs = frozenset(operands) if op.name in _COMMUTATIVE else tuple(operands)
        types = tuple(value.type for value in op.results)
        twin = first.setdefault((op.name, op.attrs, inputs, types, *map(_outline, op.regions)), op)
        if twin is not op:
            equal.update(zip(op.results, twin.results))
    return equal


def _outline(region: Block) -> object:
    """A reducer's ops, in a form that is equal for two that compute alike."""
    if any(op.regions for op in region.ops):
        return region
    values = (*region.args, *(value for op in region.ops for value in op.results))
    numbers: dict[Value, object] = {value: number for number, value in enumerate(values)}
    steps = [(op.name, op.attrs, *(numbers.get(value, value) for value in op.operands)) for op in region.ops]
    return *steps, *(numbers.get(value, value) for value in region.returns)


def _is_users(op: Op) -> bool:
    return op.why is not None and op.why.rule == WRITTEN_BY_USER and bool(op.results)
