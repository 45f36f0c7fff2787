"""Ops that compute the same, such as `a + b` and `b + a`.

Two dots of the same operands are twins. Their all-reduces are not, since the partitioner gave each a channel of its
own, whereas the user's `psum`s share one channel and can be twins. XLA: `hlo_cse.cc`.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from spmdsim.ir.dataflow import has_effect
from spmdsim.ir.nodes import Block, Op, Value
from spmdsim.ir.ops import WITH_BODY, combining_op
from spmdsim.records.reason import WRITTEN_BY_USER

_COMMUTATIVE = frozenset({"add", "multiply", "maximum", "minimum", "and", "or", "xor"})
_NEVER = WITH_BODY | {"return", "rng", "capture"}


def meaning(op: Op, operands: Sequence[Value], block: Block | None = None) -> Hashable:
    """A key that an op of this `block`, if it had these operands, would share with its twins alone."""
    if op.name in _NEVER or not op.results or has_effect(op):
        return op
    if op.why and op.why.rule != WRITTEN_BY_USER and "channel_handle" in op.attrs:
        return op
    if op.name == "constant" and (literal := op.attrs.value).is_splat:
        return block, literal.type, literal.splat.tobytes()
    read = frozenset(operands) if op.name in _COMMUTATIVE else tuple(operands) or block
    if op.regions or len(op.results) > 1:
        return op.name, op.attrs, read, *(value.type for value in op.results), *map(_formula, op.regions)
    return op.name, op.attrs, read, op.results[0].type


def _formula(region: Block) -> Hashable:
    """A reducer's ops, in a form that is equal for two that compute alike."""
    if simple := combining_op(region):
        return simple
    if any(op.regions for op in region.ops):
        return region
    values = (*region.args, *(value for op in region.ops for value in op.results))
    numbers: dict[Value, object] = {value: number for number, value in enumerate(values)}
    steps = [(op.name, op.attrs, *(numbers.get(value, value) for value in op.operands)) for op in region.ops]
    return *steps, *(numbers.get(value, value) for value in region.returns)
