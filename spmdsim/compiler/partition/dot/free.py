"""Grouping devices by one operand's free dimensions: each group computes some rows of the result.

That operand, the *leader*, stays as it is. Every group needs all of the other operand, so whatever
of it is cut between groups is gathered. On a mesh x=2, y=4, with groups that share an x:

    [16@x, 8] @ [8@x, 32@y] -> [16@x, 32@y]     gathers the right operand over x, and leaves
    [8, 8] @ [8, 32@y] -> [8, 32@y]             for each group

This is the all-gather of the weights in fully sharded data parallelism.

XLA: PartitionDotGroupOnNonContractingImpl, in dot_handler.cc.
"""

from __future__ import annotations

from spmdsim.compiler.partition.dot.batch import grouped_as
from spmdsim.compiler.partition.dot.contraction import GATHERED, LHS, OUT, RHS, Contraction, DotSteps, Route, by_side
from spmdsim.compiler.partition.dot.matching import copied_to, copies_in, dims_between, group_copies, whole_in
from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.sides import Dims, on
from spmdsim.sharding.grouping import Grouped, align, group, same_groups, ungroup
from spmdsim.sharding.tiling import Tiling


def group_by_free_dimensions(c: Contraction) -> DotSteps | None:
    """An operand and the result have equally many tiles on free dimensions. Costs a gather of the other."""
    side, dims = _leader(c)
    if not dims:
        return None
    leader, out = grouped_as(c, side, OUT, dims), group(c.want, on(OUT, dims))
    if c.strict and ungroup(leader) is not c.tilings[side]:
        return None
    route, other = _give_to_every_group(c, 1 - side, out)
    inner = c.within(leader, other, out) if side == LHS else c.within(other, leader, out)
    # XLA stops before the route's last step, and assumes that a gathered operand lines up with the groups.
    fault = wrong_numbers.UNALIGNED_OPERAND if len(route) > 2 and route[-2] is not route[-1] else None
    return DotSteps(by_side(side, (ungroup(leader),), route), c.want, out.groups, inner, fault=fault)


def group_by_copies(c: Contraction) -> DotSteps | None:
    """Both operands are replicated, so each set of devices that holds the result once works alone. Free."""
    if not (c.want.is_partial and c.tilings[LHS].is_replicated and c.tilings[RHS].is_replicated):
        return None
    out = group_copies(c.want, c.want.copies)
    inner = c.within(whole_in(out, c.types[LHS].rank), whole_in(out, c.types[RHS].rank), out)
    return DotSteps(((), ()), c.want, out.groups, inner)


def _leader(c: Contraction) -> tuple[int, Dims]:
    """The operand to group by, and along which dimensions. Of two, the one that leaves less to gather."""
    free = c.roles.free
    fitting = [side for side in (RHS, LHS) if c.tiles(side, free[side]) == c.tiles(OUT, free[side]) > 1]
    if fitting:
        side = min(fitting, key=lambda side: c.tiles(side, free[side]) * c.shard(1 - side).bytes)
        return side, free[side]
    for side in LHS, RHS:
        if c.tiles(side, free[side]) > 1 and c.tiles(OUT, free[side]) > 1:
            return side, tuple(dim for dim in free[side] if c.tiles(side, (dim,)) == c.tiles(OUT, (dim,)) > 1)
    return LHS, ()


def _give_to_every_group(c: Contraction, side: int, out: Grouped) -> tuple[Route, Grouped]:
    """How each group comes to hold all of an operand: from where it is, by a detour, or replicated."""
    tiling = c.tilings[side]
    route: Route = ()
    grouped = _lined_up(tiling, out) or _gathered_in_one_role(c, side, out)
    if grouped is None and tiling.is_tiled and not c.roles.spatial:
        tiling = _natural_tiling(c, side)
        route, grouped = (tiling,), _lined_up(tiling, out)
    if grouped is None:
        return GATHERED, whole_in(out, tiling.rank)
    shared = copied_to(out, grouped.inner)
    if grouped.dims != shared.dims:
        moved = ungroup(grouped)
        if not (tiling.is_partial and same_groups(group(moved, grouped.dims).groups, out.groups)):
            tiling = moved
        route += (tiling, tiling.replicate(grouped.dims))
    return (*route, ungroup(shared)), shared


def _lined_up(tiling: Tiling, out: Grouped) -> Grouped | None:
    """The operand on the result's groups, if it has copies for them all or is cut between just them."""
    count = out.groups.shape[0]
    if tiling.is_partial and tiling.copies % count == 0:
        for dim in reversed(range(tiling.rank + 1)):
            swapped = tiling.project(tiling.rank if other == dim else other for other in range(tiling.rank))
            if swapped.copies % count == 0 and (found := copies_in(out, swapped)):
                return found
        return align(group_copies(tiling, count), out, any_order=True)
    dims = dims_between(out.groups, tiling)
    return align(group(tiling, dims), out, any_order=True) if dims else None


def _gathered_in_one_role(c: Contraction, side: int, out: Grouped) -> Grouped | None:
    """The operand grouped by a role with a tile for each group, if its other role fits as it is."""
    contracting, free = c.roles.contracting, c.roles.free[side]
    options = [
        dims
        for dims, rest, partner in ((contracting, free, OUT), (free, contracting, 1 - side))
        if c.tiles(side, dims) == out.groups.shape[0] and c.tiles(side, rest) == c.tiles(partner, rest)
    ]
    if not options:
        return None
    dims = options[0] if c.shard(side).bytes <= c.shard(OUT).bytes else options[-1]
    return align(group(c.tilings[side], on(side, dims)), out, any_order=True)


def _natural_tiling(c: Contraction, side: int) -> Tiling:
    """The tiling that the result and the other operand suggest for this one. XLA: InferDotOperandSharding."""
    roles = c.roles
    by_result = c.carry(OUT, side, roles.batch + roles.free[side])
    by_operand = c.carry(1 - side, side, roles.batch + roles.contracting)
    return by_result.merge(by_operand) or max(by_result, by_operand, key=lambda tiling: tiling.tiles)
