"""`dynamic_slice` and `dynamic_update_slice`, whose positions are known only at run time.

A permute's pairs are fixed when the program is compiled, so no halo can follow a moving index, and
the sliced dimensions are gathered. The exception is an update that is sure to fall within one
shard, as a single row must:

    cache.at[t].set(row)      f32[16@x, 4]     free: the shard that holds row t writes it
    cache[t]                                   an all-gather of the whole cache

XLA: HandleDynamicSlice, HandleDynamicUpdateSlice and AnalyzeDynamicUpdateSlice.
"""

from __future__ import annotations

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.rules import Results, on_whole_arrays, partition_rule
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir import Op, Value
from spmdsim.ir.builder import attrs, index_dtype
from spmdsim.sharding.arithmetic import trunc_div
from spmdsim.sharding.tiling import Shape, Tiling


@partition_rule("dynamic_slice", repeatable=True)
def dynamic_slice(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """Slices each shard if the result is cut only along dimensions that are taken whole. Otherwise gathers them all."""
    x, shape = args[0], op.result.shape
    if not want.is_tiled or any(shape[dim] != x.shape[dim] for dim in want.cut_dims):
        return on_whole_arrays(ctx, op, args, want)
    operands = [ctx.reshard(x, want), *_starts(ctx, args[1:], shape, x.shape)]
    return ctx.per_device(op, operands, want, attrs(slice_sizes=want.shard_shape(shape)))


@partition_rule("dynamic_update_slice")
def dynamic_update_slice(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """Updates in place if one shard can take it all, and otherwise gathers the dimensions that it is placed along."""
    if not want.is_tiled:
        return on_whole_arrays(ctx, op, args, want)
    x, update = args[:2]
    sliced = [dim for dim in range(x.rank) if update.shape[dim] != x.shape[dim]]
    result = ctx.first((_update_within_one_shard, _gather_the_updated_dimensions), op, args, want, sliced)
    assert result is not None
    return result


def _update_within_one_shard(
    ctx: Context, op: Op, args: list[Sharded], want: Tiling, sliced: list[int]
) -> Sharded | None:
    """Every shard tries the update, and all but the one that it belongs to discard the outcome.

    An index beyond the end is clamped first, as the op requires. XLA forgets to, and then no shard writes.
    """
    cut = [dim for dim in sliced if want.counts[dim] > 1]
    if not cut or not all(_fits_one_shard(op, dim, want) for dim in cut):
        return None
    if any(_constant_start(op, dim) != _constant_start(op, dim, clamped=True) for dim in cut):
        wrong_numbers.warn(ctx, wrong_numbers.UNCLAMPED_START)
    if not all(_fits_one_shard(op, dim, want, clamped=True) for dim in cut):
        return None
    x, update = ctx.reshard(args[0], want), ctx.reshard(args[1], want.replicate(sliced))
    starts: list[Value | int] = [0] * x.rank
    for dim in sliced:
        starts[dim] = _clamped(ctx, ctx.replicate(args[2 + dim]).value, x.shape[dim] - update.shape[dim])
    mine = None
    for dim in cut:
        size = x.value.shape[dim]
        here = ctx.compare(ctx.div(starts[dim], size), "EQ", ctx.ordinal(want, dim))
        mine = here if mine is None else ctx.binary("and", mine, here)
        starts[dim] = ctx.sub(starts[dim], ctx.offset(want, dim, size))
    assert mine is not None
    return Sharded(ctx.select(mine, ctx.dynamic_update_slice(x.value, update.value, starts), x.value), x.shape, want)


def _gather_the_updated_dimensions(
    ctx: Context, op: Op, args: list[Sharded], want: Tiling, sliced: list[int]
) -> Sharded:
    """Updates in the finer of the operand's and the result's tilings, with the `sliced` dimensions whole."""
    x, update, *starts = args
    tiling = (x.tiling if x.tiling.tiles > want.tiles else want).replicate(sliced)
    operands = [ctx.reshard(x, tiling), ctx.reshard(update, tiling), *_starts(ctx, starts, update.shape, x.shape)]
    return ctx.per_device(op, operands, tiling)


def _starts(ctx: Context, starts: list[Sharded], part: Shape, whole: Shape) -> list[Sharded]:
    """Along a dimension that is taken whole, any start is clamped to 0. So whatever computed it is not needed."""
    return [
        Sharded(ctx.scalar(0, start.dtype), (), ctx.replicated(0)) if size == extent else ctx.replicate(start)
        for start, size, extent in zip(starts, part, whole)
    ]


def _fits_one_shard(op: Op, dim: int, tiling: Tiling, clamped: bool = False) -> bool:
    """Whether the update is one element long along `dim`, or starts at a constant and crosses no shard's end.

    XLA looks only at the start as it is written. The one that counts, which is `clamped`, must fit too.
    """
    length, start = op.operands[1].shape[dim], _constant_start(op, dim, clamped)
    size = tiling.shard_shape(op.result.shape)[dim]
    return length == 1 or (start is not None and trunc_div(start, size) == trunc_div(start + length - 1, size))


def _constant_start(op: Op, dim: int, clamped: bool = False) -> int | None:
    index = op.operands[2 + dim].op
    if index is None or index.name != "constant":
        return None
    start = int(index.attrs.value.splat)
    return min(max(start, 0), op.result.shape[dim] - op.operands[1].shape[dim]) if clamped else start


def _clamped(ctx: Context, index: Value, last: int) -> Value:
    """An index of any integer type as a signed one in `[0, last]`."""
    dtype = index_dtype(last)
    if index.type.bytes < 4 or (index.type.bytes == 4 and dtype == "i64"):
        index = ctx.convert(index, dtype)
    return ctx.convert(ctx.binary("minimum", ctx.binary("maximum", index, 0), last), dtype)
