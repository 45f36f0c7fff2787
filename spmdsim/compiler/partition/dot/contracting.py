"""Grouping devices by contracting dimensions: each group computes a partial sum of the whole result.

An all-reduce between the groups then adds them up. On a mesh x=2, y=4, with groups that share a y:

    [16@x, 8@y] @ [8@y, 32] -> [16@x, 32]       an all-reduce over y
    [16@x, 8@y] @ [8@y, 32] -> [16@x, 32@y]     the same, after which each device keeps its columns

XLA's partitioner writes the second as an all-reduce and a slice. Accelerators later fuse the two
into a reduce-scatter.

XLA: PartitionDotGroupOnContractingImpl, in dot_handler.cc.
"""

from __future__ import annotations

from spmdsim.compiler.partition.dot.batch import grouped_as, heavier_operand
from spmdsim.compiler.partition.dot.contraction import LHS, OUT, RHS, Contraction, DotSteps, PartialSums
from spmdsim.compiler.partition.dot.matching import dims_between, group_copies, lies_within, whole_in
from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.sides import Dims, on
from spmdsim.sharding.grouping import Grouped, align, group, ungroup
from spmdsim.sharding.tiling import Tiling


def group_by_contracting_dimensions(c: Contraction) -> DotSteps | None:
    """The operands have equally many tiles on all contracting dimensions, or on some. Costs an all-reduce."""
    every = c.roles.contracting
    some = tuple(dim for dim in every if c.tiles(LHS, (dim,)) == c.tiles(RHS, (dim,)) > 1)
    for dims in every, some:
        if c.tiles(LHS, dims) == c.tiles(RHS, dims) > 1:
            lhs, rhs = (grouped_as(c, side, heavier_operand(c), dims) for side in (LHS, RHS))
            if not c.strict or (ungroup(lhs), ungroup(rhs)) == c.tilings[:OUT]:
                return _summed(c, dims, lhs, rhs)
    return None


def _summed(c: Contraction, dims: Dims, lhs: Grouped, rhs: Grouped) -> DotSteps:
    """Chooses where the sum lands: on every group, or shared out among them if the result is cut that way."""
    routes, count = ((ungroup(lhs),), (ungroup(rhs),)), lhs.groups.shape[0]
    want = _tiling_to_sum_in(c, lhs, rhs)
    if want.copies % count == 0:
        out = align(group_copies(want, count), lhs, any_order=True)
    elif scattered := _scattered(c, lhs):
        out, result = scattered
        sums = PartialSums(dims, result, out.dims, scattered=True)
        is_reordered = group(result, out.dims).inner is not out.inner and dims_between(lhs.groups, c.want)
        fault = wrong_numbers.SHUFFLED_SUM if is_reordered else None
        return DotSteps(routes, result, lhs.groups, c.within(lhs, rhs, out), sums, fault=fault)
    else:
        out = whole_in(lhs, want.rank)
    return DotSteps(
        routes, ungroup(out), lhs.groups, c.within(lhs, rhs, out), PartialSums(dims, ungroup(lhs), lhs.dims)
    )


def _tiling_to_sum_in(c: Contraction, lhs: Grouped, rhs: Grouped) -> Tiling:
    """The wanted tiling, or the one that the product has by itself if slicing that gives the wanted one."""
    if c.want.copies % lhs.groups.shape[0] == 0 or lhs.inner.is_tiled == rhs.inner.is_tiled:
        return c.want
    side, grouped = (LHS, lhs) if lhs.inner.is_tiled else (RHS, rhs)
    natural = c.carry(side, OUT, c.roles.batch + c.roles.free[side] + c.roles.spatial, ungroup(grouped))
    return natural if lies_within(c.types[OUT].shape, c.want, natural) else c.want


def _scattered(c: Contraction, lhs: Grouped) -> tuple[Grouped, Tiling] | None:
    """The result with a tile for each group, and its tiling. Any group can keep any tile of a sum."""
    if dims := dims_between(lhs.groups, c.want):
        return align(group(c.want, dims), lhs, any_order=True), c.want
    for role in *c.roles.free, c.roles.batch:
        if c.tiles(OUT, role) == lhs.groups.shape[0]:
            out = align(group(c.want, on(OUT, role)), lhs)
            return out, ungroup(out)
    return None
