"""`slice`, `pad` and `reverse`: every element keeps its order, but not its shard.

Results are shared out evenly from the start of a dimension, so a slice moves data even where it
hardly changes the array. With 12 elements in 3 shards:

    x          a b c d | e f g h | i j k l
    x[1:]      b c d e | f g h i | j k l .       one element comes down from each neighbour
    x[:9]      a b c   | d e f   | g h i         shard 1 needs one element and shard 2 two: both get two

XLA: HandleSlice, HandlePad and HandleReverse.
"""

from __future__ import annotations

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.quirks.named_shardings import reshard_unnamed
from spmdsim.compiler.partition.rules import Results, on_whole_arrays, partition_rule
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.partition.windows.geometry import Window
from spmdsim.compiler.partition.windows.operand import padded_on_left, windowed
from spmdsim.ir import Op, Value
from spmdsim.sharding.tiling import Shape, Tiling


@partition_rule("slice", repeatable=True)
def static_slice(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """Slices in the finer of the operand's and the result's tilings. It costs a halo exchange in each sliced one."""
    (x,) = args
    for tiling in (x.tiling, want) if x.tiling.tiles > want.tiles else (want,):
        if tiling.is_tiled and (result := _slice_in(ctx, op, ctx.reshard(x, tiling), want)):
            return result
    return on_whole_arrays(ctx, op, args, want)


def _slice_in(ctx: Context, op: Op, x: Sharded, want: Tiling) -> Sharded | None:
    starts, limits, strides = op.attrs.start_indices, op.attrs.limit_indices, op.attrs.strides
    bounds = zip(starts, limits, strides, x.shape)
    windows = tuple(Window(stride=stride, low=-start, high=limit - size) for start, limit, stride, size in bounds)
    seen = windowed(ctx, x, windows, x.tiling)
    if seen is None:
        return None
    starts = tuple(-window.low for window in seen.windows)
    limits = tuple(size + window.high for size, window in zip(seen.value.shape, seen.windows))
    result = _result(ctx.slice(seen.value, starts, limits, strides), op.result.shape, x.tiling, x)
    # Equal slices share their halos, but not what later ops do with them.
    return result.copy() if result.value is seen.value and x.tiling is want else result


@partition_rule("pad", repeatable=True)
def pad(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """Padding makes shards longer, so each takes some of its neighbour's elements. It costs a halo exchange."""
    x, fill = args[0], ctx.replicate(args[1]).value
    widths = zip(op.attrs.edge_padding_low, op.attrs.edge_padding_high, op.attrs.interior_padding)
    windows = tuple(Window(low=low, high=high, base_dilation=interior + 1) for low, high, interior in widths)
    seen = windowed(ctx, x, windows, want, fill, for_pad=True) if want.is_tiled else None
    if seen is None:
        return on_whole_arrays(ctx, op, args, want)
    lows, highs = tuple(w.low for w in seen.windows), tuple(w.high for w in seen.windows)
    padded = ctx.pad(seen.value, fill, lows, highs, op.attrs.interior_padding)
    shape = op.result.shape
    return _result(seen.results_of(ctx, padded, want.shard_shape(shape)), shape, want, x)


@partition_rule("reverse", repeatable=True)
def reverse(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """Shards swap with their mirror images and reverse themselves. It costs a permute, and halos if they are uneven."""
    if want.is_tiled:
        dims = op.attrs.dimensions
        with ctx.strategy("mirror the shards"):
            mirrored = reshard_unnamed(ctx, args[0], want.reverse(dims))
        if shifted := padded_on_left(ctx, mirrored, dims):
            return Sharded(ctx.emit("reverse", (shifted,), shifted.type, op.attrs), mirrored.shape, want)
    return on_whole_arrays(ctx, op, args, want)


def _result(value: Value, shape: Shape, tiling: Tiling, operand: Sharded) -> Sharded:
    """A result whose shard may be its operand's own, as for `x[:-1]`. It is another array all the same.

    A known gap: if a pad only adds or drops an uneven dimension's padding, as in the gradient of a shift, XLA reshards
    the pad and its operand as one array. We reshard each.
    """
    result = Sharded(value, shape, tiling)
    return result.copy() if value is operand.value else result
