"""The order in which strategies are tried, and the carrying out of the first that applies.

A strategy that groups devices leaves a smaller contraction, which climbs the same ladder. So a
layer under fully sharded and tensor parallelism, on a mesh data=2, model=4, takes two steps:

    [16@data, 32@model] @ [32@model, 8@data] -> [16@data, 8]    group by free dimensions: all-gather
    [8, 32@model] @ [32@model, 8] -> [8, 8]                     group by contracting dimensions: all-reduce
    [8, 8] @ [8, 8] -> [8, 8]                                   one device's dot

The ladder is climbed twice. The first time is *strict*: operands may be gathered, but groups are
only formed where the devices already line up. On a GPU, a large enough contraction may be a
`windowed_einsum` instead, at any depth.

XLA: PartitionDot, in dot_handler.cc.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.dot import channels, direct, windowed_einsum
from spmdsim.compiler.partition.dot.batch import group_by_batch_dimensions
from spmdsim.compiler.partition.dot.contracting import group_by_contracting_dimensions
from spmdsim.compiler.partition.dot.contraction import (
    LHS,
    OUT,
    RHS,
    Contraction,
    DotSteps,
    Multiply,
    PartialSums,
    Roles,
)
from spmdsim.compiler.partition.dot.free import group_by_copies, group_by_free_dimensions
from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.reasons import name_of
from spmdsim.compiler.partition.rules import on_whole_arrays
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.partition.sides import on
from spmdsim.compiler.partition.windows.convolution import convolve_with_halos
from spmdsim.ir import Op, Value
from spmdsim.sharding.devices import memoised
from spmdsim.sharding.tiling import Tiling

Strategy = Callable[[Contraction], DotSteps | None]

LADDER: tuple[Strategy, ...] = (
    direct.operands_share_a_batch_cut,
    direct.one_operand_fits_the_result,
    group_by_batch_dimensions,
    group_by_free_dimensions,
    group_by_contracting_dimensions,
    group_by_copies,
    direct.result_is_cut_in_one_role,
    direct.sum_rather_than_gather,
)

CHANNEL_LADDER: tuple[Strategy, ...] = (channels.group_by_channel_groups, channels.keep_only_channel_groups)
"""For a convolution with feature or batch groups, in place of `LADDER`."""

LAST_RESORTS: tuple[Strategy, ...] = (direct.operands_follow_the_result, direct.replicate_both_operands)


class Choice(NamedTuple):
    name: str
    steps: DotSteps
    after_halos: bool = False
    """Whether the steps are only for the case that a convolution cannot exchange halos."""


@memoised
def choose(c: Contraction) -> Choice:
    """The first strategy that applies."""
    if not c.roles.has_groups:
        return _climb(c, LADDER)._replace(after_halos=_is_cut_in_space(c))
    if channels.mixes_channels(c):
        return _climb(c, ())
    if steps := channels.share_out_channel_groups(c):
        return Choice(name_of(channels.share_out_channel_groups), steps)
    return _climb(c, CHANNEL_LADDER)._replace(after_halos=True)


def _climb(c: Contraction, ladder: Iterable[Strategy]) -> Choice:
    strict = c._replace(strict=True)
    attempts = ((strict, ladder), (c, ladder), (c, LAST_RESORTS))
    return next(Choice(name_of(s), steps) for problem, rungs in attempts for s in rungs if (steps := s(problem)))


def _is_cut_in_space(c: Contraction) -> bool:
    """Whether a spatial dimension is cut, and there is no batch or contraction to group by first."""
    sides, roles = (LHS, RHS, OUT), c.roles
    return (
        any(c.tiles(side, roles.spatial) > 1 for side in sides)
        and all(c.tiles(side, roles.batch) == 1 for side in sides)
        and any(c.tiles(side, roles.contracting) == 1 for side in (LHS, RHS))
    )


def contract(ctx: Context, op: Op, args: list[Sharded], want: Tiling, roles: Roles, multiply: Multiply) -> Sharded:
    """Partitions a dot or a convolution."""
    if want.owner is not None:
        return on_whole_arrays(ctx, op, args, want)[0]
    lhs, rhs = (arg if arg.tiling.owner is None else ctx.replicate(arg) for arg in args)
    if lhs.key is rhs.key:
        rhs = rhs.copy()  # So in `x @ x`, the two operands share no gather.
    c = Contraction(roles, (lhs.type, rhs.type, op.result.type), (lhs.tiling, rhs.tiling, want))
    return _solve(ctx, op, c, [lhs, rhs], multiply)


def _solve(ctx: Context, op: Op, c: Contraction, args: list[Sharded], multiply: Multiply) -> Sharded:
    shape = c.types[OUT].shape
    if not (c.tilings[LHS].is_tiled or c.tilings[RHS].is_tiled or c.want.is_tiled):
        return Sharded(multiply(args[LHS].value, args[RHS].value), shape, c.want)
    name, steps, after_halos = choose(c)
    if after_halos and (value := convolve_with_halos(ctx, op, args[LHS], args[RHS], shape, c.want, multiply)):
        return Sharded(value, shape, c.want)
    if (ring := windowed_einsum.ring_for(ctx, op, c)) and not windowed_einsum.shares_an_operand(ctx, args):
        return Sharded(windowed_einsum.multiply_in_turns(ctx, c, ring, args, multiply), shape, c.want)
    if steps.fault:
        wrong_numbers.warn(ctx, steps.fault)
    with ctx.strategy(name):
        args = [_prepared(ctx, steps, side, arg) for side, arg in enumerate(args)]
        return ctx.reshard(_product(ctx, op, c, steps, args, multiply), c.want)


def _prepared(ctx: Context, steps: DotSteps, side: int, operand: Sharded) -> Sharded:
    if side in steps.sliced:
        operand = operand.copy()
    for tiling in steps.routes[side]:
        operand = ctx.reshard(operand, tiling) if tiling else ctx.replicate(operand)
    return ctx.mask(operand, 0, on(side, steps.sums.contracted)) if steps.sums else operand


def _product(ctx: Context, op: Op, c: Contraction, steps: DotSteps, args: list[Sharded], multiply: Multiply) -> Sharded:
    """Partial sums are added up right after the multiplication, however deep in the groups that is."""
    sums, inner, shape = steps.sums, steps.inner, c.types[OUT].shape

    def multiply_and_add(lhs: Value, rhs: Value, /, **changes: Any) -> Value:
        return _add_up(ctx, multiply(lhs, rhs, **changes), sums)

    if inner is None or steps.groups is None:
        return Sharded(multiply_and_add(args[LHS].value, args[RHS].value), shape, steps.result)
    members = ctx.within(steps.groups)
    args = [arg.seen_as(type.shape, tiling) for arg, type, tiling in zip(args, inner.types, inner.tilings)]
    if sums and sums.scattered and _cuts(ctx, op, inner, sums.dims):
        wrong_numbers.warn(ctx, wrong_numbers.SHUFFLED_SUM)  # XLA slices what is already a slice.
        inner = inner._replace(types=(*inner.types[:OUT], c.types[OUT]))
        return Sharded(_add_up(ctx, _solve(members, op, inner, args, multiply).value, sums), shape, steps.result)
    return _solve(members, op, inner, args, multiply_and_add).seen_as(shape, steps.result)


def _add_up(ctx: Context, partial: Value, sums: PartialSums | None) -> Value:
    if sums is None:
        return partial
    if not sums.scattered:
        return ctx.combine(partial, sums.tiling, sums.dims)
    dims = [dim for dim in sums.dims if dim < sums.tiling.rank]
    total = Sharded(ctx.combine(partial, sums.tiling, dims), partial.shape, ctx.replicated(sums.tiling.rank))
    tile = ctx.reshard(total, sums.tiling.keep(dims))
    ctx.forget_reshard(tile, total.tiling)  # So the all-reduce and the slice can later become a reduce-scatter.
    return ctx.combine(tile.value, sums.tiling, sums.dims[len(dims) :])


def _cuts(ctx: Context, op: Op, c: Contraction | None, dims: tuple[int, ...]) -> bool:
    """Whether the product is cut along any of `dims` at some depth of its groups."""
    if c is None:
        return False
    steps, ring = choose(c).steps, windowed_einsum.ring_for(ctx, op, c)
    cut = (*steps.result.cut_dims, *(on(OUT, ring.dims) if ring else ()))
    return any(dim in dims for dim in cut) or _cuts(ctx, op, steps.inner, dims)
