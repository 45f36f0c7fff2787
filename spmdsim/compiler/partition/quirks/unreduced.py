"""Values whose parts are yet to be summed, such as `f32[8@x,8]{U:y}`.

A tiling counts the devices along y as copies, but they hold different parts. XLA forgets that, in two ways.

When it reshards such a value it may hand one part to two devices. So XLA's way is tried first, and if any of its
collectives crosses y, the op is instead partitioned once for each part, as if y were a manual axis.

When an op makes such a value, XLA leaves out all of the op's all-reduces, and trusts that they were those along y. If
it had gathered the contraction instead, every device now holds the whole sum, which is later counted once for each. So
we leave out only the all-reduces along y, and where none is left out, all devices but the first take zeros.

XLA: ConvertUnreducedSharding and AllReduceAlongShardingDims.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.reasons import COMBINE
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir import NO_ATTRS, Op, Value
from spmdsim.ir.ops import WITH_BODY, combining_op, written_groups
from spmdsim.sharding.axes import without
from spmdsim.sharding.groups import Groups
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.placement import manual_groups
from spmdsim.sharding.sharding import Sharding

Apply = Callable[[Context, list[Sharded]], list[Sharded]]
Leaders = NDArray[np.int64]
"""Sorts the devices into groups, by giving for each the lowest id in its group."""

_COMBINERS = {"sum": "add", "max": "maximum", "min": "minimum"}


def respecting_parts(ctx: Context, op: Op, args: list[Sharded], apply: Apply) -> list[Sharded]:
    """`apply(ctx, args)`, which partitions `op`, amended so that the parts of unreduced values add up."""
    start = len(ctx.draft.ops)
    results = _keeping_parts_apart(ctx, op, args, apply)
    sharding = op.results[0].sharding if op.results else None
    if sharding is None or not sharding.unreduced or op.name in WITH_BODY:
        return results
    return _left_in_parts(ctx, op, sharding, ctx.draft.ops[start:], results)


# Unreduced operands


def _keeping_parts_apart(ctx: Context, op: Op, args: list[Sharded], apply: Apply) -> list[Sharded]:
    found = _unreduced_axes(op)
    if found is None or not _crosses(ctx.aside(), args, apply, *found):
        return apply(ctx, args)
    wrong_numbers.warn(ctx, wrong_numbers.PARTS_MIXED)
    mesh, names = found
    manual = tuple(sorted({*ctx.manual, *names}))
    part = Context(ctx.job, ctx.draft, manual_groups(mesh, manual), ctx.hooks, manual)
    with ctx.strategy("keep unreduced parts apart"):
        return _seen_by(ctx, op.results, apply(part, _seen_by(part, op.operands, args)))


def _unreduced_axes(op: Op) -> tuple[Mesh, set[str]] | None:
    """The axes along which an operand is unreduced, provided that they cut none of the op's values."""
    first = next((value.sharding for value in op.operands if value.sharding and value.sharding.unreduced), None)
    if first is None or op.name in WITH_BODY:
        return None
    names = {axis.name for axis in first.unreduced}
    dims = [dim for value in (*op.operands, *op.results) if value.sharding for dim in value.sharding.dims]
    return None if any(axis.name in names for dim in dims for axis in dim.axes) else (first.mesh, names)


def _crosses(trial: Context, args: list[Sharded], apply: Apply, mesh: Mesh, names: set[str]) -> bool:
    apply(trial, args)
    members = map(written_groups, trial.draft.ops)
    return any(names.intersection(groups.axes(mesh)) for groups in members if groups)


def _seen_by(ctx: Context, values: Sequence[Value], shards: Sequence[Sharded]) -> list[Sharded]:
    return [shard.seen_as(shard.shape, ctx.tiling_of(value)) for value, shard in zip(values, shards)]


# Unreduced results


def _left_in_parts(ctx: Context, op: Op, sharding: Sharding, written: list[Op], totals: list[Sharded]) -> list[Sharded]:
    """Turns the `totals` that the `written` ops compute into parts along the axes that `op` makes unreduced."""
    inherited = [axis for value in op.operands if value.sharding for axis in value.sharding.unreduced]
    axes = [axis for axis in without(sharding.unreduced, inherited) if axis.name not in ctx.manual]
    size = ctx.job.module.partitions
    holders = _leaders([Groups.along(sharding.mesh, axes)], size)
    sums = [each for each in written if each.why and each.why.rule == COMBINE]
    spared = [each for each in sums if _can_wait(each, written, sharding, holders)]
    sharers = _leaders([each.attrs.replica_groups for each in spared], size)
    if math.prod(each.attrs.replica_groups.size for each in spared) != np.count_nonzero(sharers == 0):
        spared, sharers = [], np.arange(size)  # They overlap.
    if len(spared) < len(sums):
        wrong_numbers.warn(ctx, wrong_numbers.SUM_LEFT_OUT)
    for each in spared:
        each.name, each.attrs, each.regions, each.why = "reshape", NO_ATTRS, (), None
    if sharding.reduction != "sum" or np.array_equal(sharers, holders):
        return totals
    if not sums and op.name == "dot_general":
        wrong_numbers.warn(ctx, wrong_numbers.COPIES_AS_PARTS)
    keeps = ctx.compare(ctx.lookup(sharers - holders, ctx.partition_id()), "EQ", 0)
    return [Sharded(ctx.select(keeps, total.value, 0), total.shape, total.tiling) for total in totals]


def _can_wait(all_reduce: Op, written: Sequence[Op], sharding: Sharding, holders: Leaders) -> bool:
    """Whether it only combines parts, as the later all-reduce will, and no op after it mixes up those parts."""
    rows = np.array(all_reduce.attrs.replica_groups.rows) % len(holders)
    if combining_op(all_reduce.regions[0]) != _COMBINERS[sharding.reduction] or np.ptp(holders[rows], axis=1).any():
        return False
    place = np.empty_like(holders)
    place[rows] = np.arange(rows.shape[1])
    parts = set(all_reduce.results)
    for op in written:
        if parts.isdisjoint(op.operands):
            continue
        parts.update(op.results)
        if (groups := written_groups(op)) and np.ptp(place[np.array(groups.rows) % len(place)], axis=1).any():
            return False
    return True


def _leaders(groupings: Iterable[Groups], size: int) -> Leaders:
    """Of the groups that collectives over each of `groupings` reach, one after the other."""
    leaders = np.arange(size)
    for groups in groupings:
        rows = np.array(groups.rows) % size
        leaders[rows] = leaders[rows].min(axis=1, keepdims=True)
    return leaders
