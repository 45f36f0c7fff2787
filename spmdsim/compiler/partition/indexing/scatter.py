"""The rule for `scatter`.

A scatter skips indices that are out of bounds, so a group that holds some rows of the table needs
no mask. It is splitting the indices that costs: each group then applies its own updates, and an
all-reduce combines whole tables. Only the first group starts from the real table:

    table [5, 5]    adds 1 at index 0    [6, 5]
    table [0, 0]    adds 2 at index 1    [0, 2]        all-reduce: [6, 7]

That is how the gradient of an embedding comes to be all-reduced in full.

XLA: HandleScatter and PartitionScatter.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.indexing import steps
from spmdsim.compiler.partition.indexing.iotas import counting_components
from spmdsim.compiler.partition.indexing.ranking import ranked, stand_in
from spmdsim.compiler.partition.indexing.roles import INDICES, SLICES, TABLE, Grouping, Indexing, roles_of
from spmdsim.compiler.partition.quirks import scatter as quirks
from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.quirks.named_shardings import is_named
from spmdsim.compiler.partition.rules import on_whole_arrays, partition_rule
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir import Op, Type
from spmdsim.ir.attrs import GatherDims
from spmdsim.ir.ops import combining_op
from spmdsim.sharding.tiling import Shape, Tiling

_REPLICATE = "replicate table, indices and updates"


class Sides(NamedTuple):
    """A scatter may update several tables, each with slices of its own, at the same indices."""

    tables: list[Sharded]
    indices: Sharded
    slices: list[Sharded]

    def map(self, f: Callable[[int, Sharded], Sharded]) -> Sides:
        return Sides([f(TABLE, x) for x in self.tables], f(INDICES, self.indices), [f(SLICES, x) for x in self.slices])


Solver = Callable[[Context, Op, Indexing, Sides, Tiling], list[Sharded]]


@partition_rule("scatter")
def scatter(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> list[Sharded]:
    """Costs what the best method does, and then what is left inside its groups.

    The indices are split only if the scatter adds, multiplies, or takes a minimum or a maximum. So `x.at[i].set(u)`
    gathers `i` and `u`. A known gap: for a scatter into several tables, XLA may choose other methods.
    """
    if want.owner is not None:
        return on_whole_arrays(ctx, op, args, want)
    args = [arg if arg.tiling.owner is None else ctx.replicate(arg) for arg in args]
    args = [arg.copy() if any(arg.key is other.key for other in args[:i]) else arg for i, arg in enumerate(args)]
    n = len(op.results)
    sides = Sides(_alike(ctx, args[:n]), quirks.repadded(ctx, args[n]), _alike(ctx, args[n + 1 :]))
    table, indices, slices = firsts = sides.tables[0], sides.indices, sides.slices[0]
    numbers = GatherDims(*op.attrs.scatter_dimension_numbers)
    iotas = counting_components(op.operands[n], numbers.index_vector_dim)
    roles = roles_of(numbers, table.shape, indices.shape, _slice_sizes(numbers, table.rank, slices.shape), iotas)
    p = Indexing(
        roles,
        tuple(x.type for x in firsts),
        tuple(x.tiling for x in firsts),
        ctx.behaviours,
        tuple(is_named(ctx, x) for x in firsts),
    )
    return _solve(ctx, op, p, sides, want)


def _slice_sizes(numbers: GatherDims, rank: int, slices: Shape) -> Shape:
    windows = (slices[dim] for dim in numbers.offset_dims)
    absent = numbers.collapsed_slice_dims + numbers.operand_batching_dims
    return tuple(1 if dim in absent else next(windows) for dim in range(rank))


def _alike(ctx: Context, arrays: Sequence[Sharded]) -> list[Sharded]:
    """The arrays in one tiling: with the cuts of all if those fit together, or else the first one's."""
    common: Tiling | None = arrays[0].tiling
    for x in arrays[1:]:
        common = common and common.merge(x.tiling)
    return [ctx.reshard(x, common or arrays[0].tiling) for x in arrays]


def _solve(ctx: Context, op: Op, p: Indexing, sides: Sides, want: Tiling) -> list[Sharded]:
    def trial(scratch: Context, grouping: Grouping) -> list[Sharded]:
        return _carry_out(scratch, op, p, grouping, sides.map(lambda _, x: stand_in(ctx, x)), want, _on_whole_arrays)

    sharding = op.operands[-1].sharding
    mesh = tuple(sharding.mesh.shape.values()) if sharding else ()
    for name, tried in ranked(ctx, p, trial, may_split_indices=_identity(op) is not None):
        if grouping := quirks.split_listed_dimensions_of_updates(p, mesh) if tried.split_indices else tried:
            with ctx.strategy(name):
                return _carry_out(ctx, op, p, grouping, sides, want, _solve)
    with ctx.strategy(_REPLICATE):
        quirks.start_in_vain(ctx, p, mesh, sides.tables[0], sides.slices[0])
    return _on_whole_arrays(ctx, op, p, sides, want)


def _on_whole_arrays(ctx: Context, op: Op, p: Indexing, sides: Sides, want: Tiling) -> list[Sharded]:
    with ctx.strategy(_REPLICATE):
        tables, indices, slices = sides.map(lambda _, x: ctx.replicate(x))
    operands = [x.value for x in (*tables, indices, *slices)]
    local = ctx.emit_op(op.name, operands, [table.type for table in tables], op.attrs, op.regions)
    return [ctx.reshard(steps.holding(table, value), want) for table, value in zip(tables, local.results)]


def _carry_out(
    ctx: Context, op: Op, p: Indexing, grouping: Grouping, sides: Sides, want: Tiling, solve: Solver
) -> list[Sharded]:
    quirks.forget_resharded_indices(ctx, grouping, sides.indices)
    tables, indices, slices = sides.map(lambda side, x: steps.bring(ctx, grouping, side, x))
    quirks.keep_resharded_indices_private(ctx, grouping, sides.indices)
    if grouping.shifted:
        indices = steps.widened(ctx, indices)
        indices = steps.holding(
            indices, ctx.sub(indices.value, steps.starts(ctx, p.roles, grouping, tables[0], indices))
        )
    split = [dim for dim in grouping.sides[INDICES].dims if dim < indices.rank]
    if not indices.tiling.keep(split).divides(indices.shape):
        if indices.tiling.copies > 1:
            wrong_numbers.warn(ctx, wrong_numbers.PADDING_SCATTERED)
        indices = steps.widened(ctx, indices)
        indices = ctx.mask(indices, _out_of_bounds(indices), split)
    if grouping.split_indices:
        tables = [_in_first_group_only(ctx, tables[0], indices.tiling, split, _identity(op))]
    inner, members = p.within(grouping.sides), ctx.within(grouping.sides[TABLE].groups)
    inside = Sides(tables, indices, slices).map(lambda side, x: steps.inside(grouping, side, x))
    updated = solve(members, op, inner, inside, inner.tilings[TABLE])
    tables = [x.seen_as(table.shape, table.tiling) for x, table in zip(updated, tables)]
    if grouping.split_indices:
        tables = [steps.holding(tables[0], ctx.combine(tables[0].value, indices.tiling, split, op.regions[0]))]
    return [steps.deliver(ctx, table, want, named=False) for table in tables]


def _out_of_bounds(indices: Sharded) -> int:
    """An index for the padding, whose whole window stays outside the table whatever is later subtracted."""
    limits = np.iinfo(indices.value.type.numpy)
    return limits.min // 2 or limits.max // 2


def _in_first_group_only(ctx: Context, table: Sharded, listing: Tiling, dims: Sequence[int], identity: Any) -> Sharded:
    value = table.value
    for dim in dims:
        if listing.counts[dim] > 1:
            value = ctx.select(ctx.compare(ctx.ordinal(listing, dim), "EQ", 0), value, identity)
    return steps.holding(table, value)


def _identity(op: Op) -> Any:
    """The number that the scatter's combiner ignores, or None if it has none, as when it overwrites."""
    name, type = combining_op(op.regions[0]), op.results[0].type
    if name is None or len(op.results) > 1:
        return None
    if type.dtype == "i1":
        return {"add": False, "or": False, "maximum": False, "multiply": True, "and": True, "minimum": True}.get(name)
    if name in ("maximum", "minimum") and type.numpy.kind != "c":
        lowest, highest = _extremes(type)
        return lowest if name == "maximum" else highest
    return {"add": 0, "multiply": 1}.get(name)


def _extremes(type: Type) -> tuple[Any, Any]:
    dtype = type.numpy
    if type.dtype[0] in "ius":
        return ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
    highest = np.inf if np.isinf(dtype.type(np.inf)) else float(ml_dtypes.finfo(dtype).max)
    return -highest, highest
