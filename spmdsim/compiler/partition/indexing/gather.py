"""The rule for `gather`.

Only one method needs more than reshards. If each group holds some rows of the table, all look up
every index, keep zeros where the row was not theirs, and add up what they found:

    rows 0-1 = [a, b]    indices [3, 0]    finds [0, a]
    rows 2-3 = [c, d]    indices [3, 0]    finds [d, 0]        all-reduce: [d, a]

XLA: HandleGather and PartitionGather.
"""

from __future__ import annotations

from collections.abc import Callable

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.indexing import steps
from spmdsim.compiler.partition.indexing.iotas import counting_components
from spmdsim.compiler.partition.indexing.ranking import ranked, stand_in
from spmdsim.compiler.partition.indexing.roles import INDICES, SLICES, TABLE, Grouping, Indexing, roles_of
from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.quirks.named_shardings import is_named, reshard_unnamed
from spmdsim.compiler.partition.rules import on_whole_arrays, partition_rule
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.partition.sides import on
from spmdsim.ir import Op, Value
from spmdsim.ir.builder import attrs, combiner, replaced
from spmdsim.ir.ops import written_groups
from spmdsim.sharding.devices import DeviceArray
from spmdsim.sharding.grouping import ungroup
from spmdsim.sharding.tiling import Tiling

Solver = Callable[[Context, Op, Indexing, Sharded, Sharded], Sharded]


@partition_rule("gather")
def gather(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Sharded:
    """Costs what the best method does, and then what is left inside its groups.

    If listed dimensions are split inside another method's groups and the slices are then resharded, XLA can write an
    invalid program. Here that reshard uses the shape that one group sees.
    """
    if want.owner is not None:
        return on_whole_arrays(ctx, op, args, want)[0]
    table, indices = (arg if arg.tiling.owner is None else ctx.replicate(arg) for arg in args)
    if indices.key is table.key:
        indices = indices.copy()
    numbers = op.attrs.dimension_numbers
    iotas = counting_components(op.operands[INDICES], numbers.index_vector_dim)
    roles = roles_of(numbers, table.shape, indices.shape, op.attrs.slice_sizes, iotas)
    named = is_named(ctx, table), is_named(ctx, indices), is_named(ctx, table.copy())
    p = Indexing(
        roles, (table.type, indices.type, op.result.type), (table.tiling, indices.tiling, want), ctx.behaviours, named
    )
    return _solve(ctx, op, p, table, indices)


def _solve(ctx: Context, op: Op, p: Indexing, table: Sharded, indices: Sharded) -> Sharded:
    def trial(scratch: Context, grouping: Grouping) -> list[Sharded]:
        return [_carry_out(scratch, op, p, grouping, stand_in(ctx, table), stand_in(ctx, indices), _on_whole_arrays)]

    for name, grouping in ranked(ctx, p, trial, may_split_indices=indices.tiling.is_tiled):
        with ctx.strategy(name):
            return _carry_out(ctx, op, p, grouping, table, indices, _solve)
    return _on_whole_arrays(ctx, op, p, table, indices)


def _on_whole_arrays(ctx: Context, op: Op, p: Indexing, table: Sharded, indices: Sharded) -> Sharded:
    with ctx.strategy("replicate table and indices"):
        operands = [ctx.replicate(table).value, ctx.replicate(indices).value]
    carried = on(TABLE, p.roles.carried)
    sizes = tuple(table.shape[dim] if dim in carried else size for dim, size in enumerate(op.attrs.slice_sizes))
    slices = ctx.emit(op.name, operands, p.types[SLICES], op.attrs.replace(slice_sizes=sizes))
    return ctx.reshard(Sharded(slices, slices.shape, ctx.replicated(slices.type.rank)), p.tilings[SLICES])


def _carry_out(
    ctx: Context, op: Op, p: Indexing, grouping: Grouping, table: Sharded, indices: Sharded, solve: Solver
) -> Sharded:
    table, indices = steps.bring(ctx, grouping, TABLE, table), steps.bring(ctx, grouping, INDICES, indices)
    if grouping.shifted:
        indices = steps.in_place_of(ctx, indices, _relative(ctx, p, grouping, table, steps.widened(ctx, indices)))
    inner, members = p.within(grouping.sides), ctx.within(grouping.sides[TABLE].groups)
    found = solve(members, op, inner, steps.inside(grouping, TABLE, table), steps.inside(grouping, INDICES, indices))
    slices = found.seen_as(p.types[SLICES].shape, ungroup(grouping.sides[SLICES]))
    if grouping.split_table:
        mine = ctx.select(_in_my_part(ctx, p, grouping, indices, slices), slices.value, 0)
        slices = steps.holding(slices, ctx.combine(mine, table.tiling, grouping.shifted))
    return steps.deliver(ctx, slices, p.tilings[SLICES], named=grouping.named and not grouping.stops[SLICES])


def _relative(ctx: Context, p: Indexing, grouping: Grouping, table: Sharded, indices: Sharded) -> Value:
    """An index beyond the table means its first or last row, so it is clamped before it is shifted."""
    value = indices.value
    if grouping.split_table:
        last = steps.by_component(ctx, p.roles, indices, (table.shape[dim] - 1 for dim in p.roles.index_map))
        value = ctx.emit("clamp", (ctx.full(value.type, 0), value, last), value.type)
    return ctx.sub(value, steps.starts(ctx, p.roles, grouping, table, indices))


def _in_my_part(ctx: Context, p: Indexing, grouping: Grouping, indices: Sharded, slices: Sharded) -> Value:
    """For each element of this device's slices, whether its relative index is within its group's rows."""
    roles, part = p.roles, grouping.sides[TABLE].inner_shape(p.types[TABLE].shape)
    sizes = steps.by_component(ctx, roles, indices, (part[dim] for dim in roles.index_map))
    within = ctx.binary("and", ctx.compare(indices.value, "GE", 0), ctx.compare(indices.value, "LT", sizes))
    within = _cut_like_slices(ctx, p, grouping, steps.in_place_of(ctx, indices, within))
    if roles.vector_dim < indices.rank:
        rest = within.type.with_shape(replaced(within.shape, roles.vector_dim))
        operands = within, ctx.scalar(True, "i1")
        within = ctx.emit("reduce", operands, rest, attrs(dimensions=(roles.vector_dim,)), [combiner("and", "i1")])
    return ctx.broadcast(within, slices.value.shape, sorted(on(SLICES, roles.indexed)))


def _cut_like_slices(ctx: Context, p: Indexing, grouping: Grouping, mask: Sharded) -> Value:
    """Each group has a mask of its own. XLA takes them for copies, and we follow it unless that mixes them up."""
    slices = grouping.sides[SLICES]
    target = p.carry(ungroup(slices), SLICES, INDICES, p.roles.indexed)
    scratch, members = ctx.aside(), ctx.within(slices.groups)
    reshard_unnamed(scratch, stand_in(ctx, mask), target)
    if not any(_crosses(op, members.groups) for op in scratch.draft.ops):
        return reshard_unnamed(ctx, mask, target).value
    wrong_numbers.warn(ctx, wrong_numbers.MIXED_MASKS)
    target = p.carry(slices.inner, SLICES, INDICES, p.roles.indexed)
    return members.reshard(steps.inside(grouping, INDICES, mask), target).value


def _crosses(op: Op, groups: DeviceArray) -> bool:
    """Whether an op moves data from one of the groups to another."""
    partners = written_groups(op)
    if partners is None:
        return False
    group_of = groups.coordinates(0)
    return any(len({group_of[device % groups.size] for device in row}) > 1 for row in partners.rows)
