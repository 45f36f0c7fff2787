"""The ways to get an array from one tiling to another, in the order that XLA tries them.

Each rung either declines or writes the ops. The first few are single collectives. The next few take a *detour*: they
reshape the array, or pass through a third tiling, so that those single collectives apply. The last resort is to
gather everything and slice, and it is not rare. On a mesh x=2, y=4:

    f32[16@x,16] -> f32[16,16@x]       trade tiles: an all-to-all
    f32[16@x,16] -> f32[16@y,16]       split among copies: a slice, then a permute
    f32[16@(x,y),16] -> f32[16@x,16@y] a detour by f32[2@x,8@y,16], where y can be traded
    f32[16@x,16] -> f32[16,16@y]       the last resort: an all-gather, then a slice

XLA: PartitionedHlo::ReshardNoCache and TryComplexReshardHandling.
"""

from __future__ import annotations

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.reasons import LAST_RESORT
from spmdsim.compiler.partition.reshard.all_to_all import plan_trades, trade_tiles
from spmdsim.compiler.partition.reshard.gather import gather_into_copies, slice_whole, split_among_copies
from spmdsim.compiler.partition.reshard.permute import broadcast_again, permute_tiles
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir.builder import replaced
from spmdsim.sharding.arithmetic import ceil_div
from spmdsim.sharding.grouping import align, group, ungroup
from spmdsim.sharding.tiling import Shape, Tiling


def climb(ctx: Context, x: Sharded, target: Tiling) -> Sharded:
    """`x` cut by `target`, by the first rung that applies, or else by the last resort."""
    return _short_of_last_resort(ctx, x, target) or last_resort(ctx, x, target)


def last_resort(ctx: Context, x: Sharded, target: Tiling) -> Sharded:
    """Gathers the whole array, and slices it. XLA warns of an "involuntary full rematerialization"."""
    with ctx.strategy(LAST_RESORT):
        return ctx.reshard(ctx.replicate(x), target)


def _short_of_last_resort(ctx: Context, x: Sharded, target: Tiling) -> Sharded | None:
    if x.tiling is target:
        return x
    if target.is_replicated:
        return broadcast_again(ctx, x, target) or ctx.replicate(x)
    return ctx.first(LADDER, x, target)


def trade_with_copies(ctx: Context, x: Sharded, target: Tiling) -> Sharded | None:
    """One tiling is the other with every count moved on by a dimension, the last into the copies.

    `[a@x,b@y] -> [a,b@x]` gathers y and then trades x; the way back trades x and then slices.
    """
    partial, full = (x.tiling, target) if x.tiling.is_partial else (target, x.tiling)
    if not partial.is_partial or full.copies > 1 or partial.devices is not full.devices.reshape(1, *full.counts):
        return None
    between = full.replicate([full.rank - 1])
    if not plan_trades(between.counts, partial.counts):
        return None
    if partial is target:
        return trade_tiles(ctx, ctx.reshard(x, between), target)
    traded = trade_tiles(ctx, x, between)
    return traded and ctx.reshard(traded, target)


def detour(ctx: Context, x: Sharded, target: Tiling) -> Sharded | None:
    """Only the first detour that fits is tried. If it would end in the last resort, it is abandoned."""
    if not (x.tiling.is_tiled and target.is_tiled):
        return None
    if (split := _dimension_to_split(x.shape, x.tiling, target)) is not None:
        with ctx.strategy("split a dimension"):
            return _by_splitting(ctx, x, target, *split)
    for name, waypoint in WAYPOINTS:
        if (between := waypoint(x.tiling, target)) is not None:
            with ctx.strategy(name):
                return _by_way_of(ctx, x, between, target)
    return None


def _by_way_of(ctx: Context, x: Sharded, between: Tiling, target: Tiling) -> Sharded | None:
    if between is target:
        return ctx.reshard(x, target)
    waypoint = ctx.hooks.waypoint(ctx, x, between)
    return ctx.first(ctx.hooks.rungs_onward(LADDER, x, waypoint, target), waypoint, target)


def _dimension_to_split(shape: Shape, source: Tiling, target: Tiling) -> tuple[int, int] | None:
    """A dimension that stays cut but gains or loses a factor of its tiles, and how many tiles it keeps."""
    if source.copies != target.copies:
        return None
    ranges = [sorted(pair) for pair in zip(source.counts, target.counts)]
    all_or_none = [dim for dim, (few, many) in enumerate(ranges) if few == 1 < many]
    candidates = [
        dim
        for dim, (few, many) in enumerate(ranges)
        if 1 < few < many and many % few == 0 and (shape[dim] + -shape[dim] % few) % many == 0
    ]
    paired = [d for d in candidates if any(source.count((d, e)) == target.count((d, e)) for e in all_or_none)]
    losing = [dim for dim in candidates if source.counts[dim] > target.counts[dim]]
    return next(((dim, ranges[dim][0]) for dim in paired + losing), None)


def _by_splitting(ctx: Context, x: Sharded, target: Tiling, dim: int, kept: int) -> Sharded | None:
    """Gives the tiles that stay a dimension of their own, so that the others are all there is to move.

    XLA in jax 0.12.1 aborts if this cuts across mesh axes, as when 2 × 3 tiles are split into 3 and 2. We do what jax
    0.10.2 does.
    """

    def split(tiling: Tiling) -> Tiling:
        return tiling.recount(replaced(tiling.counts, dim, kept, tiling.counts[dim] // kept))

    shape = replaced(x.shape, dim, kept, ceil_div(x.shape[dim], kept))
    source = split(x.tiling)
    moved = _short_of_last_resort(
        ctx, Sharded(ctx.reshape(x.value, source.shard_shape(shape)), shape, source), split(target)
    )
    return moved and Sharded(ctx.reshape(moved.value, target.shard_shape(x.shape)), x.shape, target)


def _with_enough_copies(source: Tiling, target: Tiling) -> Tiling | None:
    """The source with one dimension gathered, if that makes as many copies as the target has."""
    dims = (dim for dim in source.cut_dims if source.counts[dim] * source.copies == target.copies)
    return next((source.replicate([dim]) for dim in dims), None)


def _without_copies(source: Tiling, target: Tiling) -> Tiling | None:
    """The source with its copies spread over a dimension that only the target cuts."""
    if source.copies == 1 or target.copies > 1:
        return None
    dims = (dim for dim in target.cut_dims if source.counts[dim] == 1 and target.counts[dim] % source.copies == 0)
    return next((source.move(source.rank, dim) for dim in dims), None)


def within_equal_dimensions(ctx: Context, x: Sharded, target: Tiling) -> Sharded | None:
    """Sets aside the dimensions whose counts stay, and reshards the others among the devices of each such tile."""
    dims = [dim for dim in target.cut_dims if x.tiling.counts[dim] == target.counts[dim]]
    if not dims:
        return None
    source = group(x.tiling, dims)
    goal = align(group(target, dims), source)
    part = x.copy().seen_as(source.inner_shape(x.shape), source.inner)
    moved = climb(ctx.within(source.groups), part, goal.inner)
    return climb(ctx, moved.seen_as(x.shape, ungroup(goal)), target)


WAYPOINTS = (("gather one dimension first", _with_enough_copies), ("spread the copies first", _without_copies))

LADDER = (
    broadcast_again,
    slice_whole,
    permute_tiles,
    trade_tiles,
    split_among_copies,
    gather_into_copies,
    trade_with_copies,
    detour,
    within_equal_dimensions,
)
