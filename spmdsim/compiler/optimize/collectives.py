"""What the passes on collectives share: telling whether two are alike, and writing one in another's place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from spmdsim.ir import Op, Value
from spmdsim.ir.builder import combiner
from spmdsim.ir.graph import Graph
from spmdsim.ir.ops import combining_op, group_mode
from spmdsim.records.collective import KINDS
from spmdsim.records.reason import WRITTEN_BY_USER, Reason

MOVED_BACKWARDS = "move to the previous iteration"
MOVED_FORWARDS = "move to the next iteration"


def is_collective(op: Op) -> bool:
    """As XLA counts them: without sends and receives."""
    if op.name == "custom_call":
        return op.attrs.call_target_name == "ragged_all_to_all"
    return op.name in KINDS and op.name != "send"


def is_pipelined(op: Op) -> bool:
    """Whether the collective works for another iteration than its neighbours, or is the first or last of such."""
    return op.why is not None and not {MOVED_BACKWARDS, MOVED_FORWARDS}.isdisjoint(op.why.passes)


def is_plain(op: Op) -> bool:
    """Whether a collective moves one array, and keeps its element type."""
    return len(op.results) == 1 and op.results[0].type.dtype == op.operands[0].type.dtype


def has_global_ids(op: Op) -> bool:
    return bool(op.attrs.get("use_global_device_ids"))


def reduction_of(op: Op) -> str | None:
    """The op by which an all-reduce or a reduce-scatter combines, such as `add`."""
    return combining_op(op.regions[0])


def same_groups(a: Op, b: Op) -> bool:
    left, right = a.attrs.replica_groups, b.attrs.replica_groups
    return group_mode(a) == group_mode(b) and (left is right or (left.size == right.size and left.rows == right.rows))


def remade(
    g: Graph, model: Op, operand: Value, by: str, shape: Sequence[int] | None = None, name: str = "", **changes: Any
) -> Value:
    """A collective with the line, reason and attributes of `model`, which the pass called `by` has made or moved."""
    type = operand.type if shape is None else operand.type.with_shape(tuple(shape))
    regions = model.regions
    if regions and type.dtype != model.operands[0].type.dtype:
        regions = (combiner(str(reduction_of(model)), type.dtype),)
    op = g.emit_op(name or model.name, (operand,), (type,), model.attrs.replace(**changes), regions)
    op.loc, op.origin, op.why = model.loc, model.origin, reason_after(model, by)
    return op.result


def reason_after(op: Op, by: str) -> Reason:
    return (op.why or Reason(WRITTEN_BY_USER)).after_pass(by)
