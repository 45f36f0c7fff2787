"""Ops that each device can run on its own shard, once the operands are cut to match the result.

They cost nothing beyond those reshards. With a: f32[16@x,8] and a result f32[8,16@x], a transpose is free; with a
result f32[8@x,16], a is first resharded to f32[16,8@x].
"""

from __future__ import annotations

from spmdsim.compiler.partition.context import Context, shard_type
from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.rules import Results, on_whole_arrays, partition_rule
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir import Literal, Op, Value
from spmdsim.ir.ops import ALL_ELEMENTWISE
from spmdsim.sharding.tiling import Tiling

CONSTRAINTS = ("sdy.reshard", "sdy.sharding_constraint", "sdy.propagation_barrier", "mhlo.copy")


def unconstrained(value: Value) -> Value:
    """On explicit axes, and in a partly manual region, JAX puts a constraint even on scalars."""
    while value.op and value.op.name in CONSTRAINTS:
        value = value.op.operands[0]
    return value


@partition_rule(*ALL_ELEMENTWISE, repeatable=True)
def elementwise(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Sharded:
    """Computes where the operands already agree, or else where the result is wanted.

    With a, b: f32[16@y,16] and a replicated result, a + b costs one all-gather, not two. XLA: HandleElementwise.
    """
    agree = len(args) > 1 and all(arg.tiling is args[0].tiling for arg in args)
    tiling = args[0].tiling if agree else want
    local = [ctx.reshard(arg, tiling) if arg.rank == tiling.rank else ctx.replicate(arg) for arg in args]
    return ctx.per_device(op, local, tiling)


@partition_rule(*CONSTRAINTS, always=True)
def reshard(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Sharded:
    """To XLA a constraint is a copy, which forgets where it came from: there and back again is two reshards."""
    return ctx.reshard(args[0], want).copy()


@partition_rule("optimization_barrier")
def optimization_barrier(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """Each operand passes through, cut as its result is."""
    tilings = [ctx.tiling_of(result) for result in op.results]
    return ctx.per_device_all(op, map(ctx.reshard, args, tilings), tilings)


@partition_rule("constant", repeatable=True)
def constant(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """A constant of equal elements is made in the shard's shape. Any other is made whole, and then sliced."""
    literal, whole = op.attrs.value, op.result.type
    if not (literal.is_splat and want.is_tiled and want.divides(whole.shape)):
        return on_whole_arrays(ctx, op, args, want)
    local = Literal(shard_type(whole, want), lambda: literal.splat, is_splat=True)
    return Sharded(ctx.constant(local), whole.shape, want)


@partition_rule("iota", repeatable=True)
def iota(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Sharded:
    """Each device counts on from where its shard starts. XLA: HandleIota."""
    dim, whole = op.attrs.iota_dimension, op.result.type
    if want.counts[dim] == 1:
        return ctx.per_device(op, args, want)
    if whole.shape[dim] > 1 << 31 and whole.numpy.itemsize == 8:
        wrong_numbers.warn(ctx, wrong_numbers.OFFSETS_WRAP)
    shape = want.shard_shape(whole.shape)
    indices = ctx.add(ctx.iota(shape, dim), ctx.offset(want, dim, shape[dim]))
    return Sharded(ctx.convert(indices, whole.dtype), whole.shape, want)


@partition_rule("broadcast_in_dim", repeatable=True)
def broadcast(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Sharded:
    """The operand is cut as its dimensions are in the result. The new ones cost nothing. XLA: HandleBroadcast."""
    (x,) = args
    kept = (dim if op.result.shape[dim] == size else None for dim, size in zip(op.attrs.broadcast_dimensions, x.shape))
    return ctx.per_device(op, [ctx.reshard(x, want.project(kept))], want)


@partition_rule("transpose", repeatable=True)
def transpose(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Sharded:
    """The operand is cut as the result is, with the dimensions in their old order. XLA: HandleTranspose."""
    needed = want.project(map(op.attrs.permutation.index, range(want.rank)))
    return ctx.per_device(op, [ctx.reshard(args[0], needed)], want)


@partition_rule("bitcast_convert", repeatable=True)
def bitcast_convert(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """Between types of different widths, the dimension that holds one element's parts stays whole.

    The side that has that dimension decides how the others are cut. XLA: HandleBitcastConvert.
    """
    (x,) = args
    if x.rank == want.rank:
        return elementwise(ctx, op, args, want)
    if not want.is_tiled:
        return on_whole_arrays(ctx, op, args, want)
    shared = range(min(x.rank, want.rank))
    narrow = (x.tiling if x.rank > want.rank else want).keep(shared)
    wide = narrow.project(shared)
    before, after = (narrow, wide) if x.rank > want.rank else (wide, narrow)
    return ctx.per_device(op, [ctx.reshard(x, before)], after)
