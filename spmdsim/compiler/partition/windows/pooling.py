"""`reduce_window`, and `select_and_scatter`, which is the gradient of a max pool.

A pool of 3 with stride 1 over `f32[16@x]` needs one element from each neighbour: two permutes. Its
gradient needs more. Every window that overlaps a shard may send its gradient there, so the shard
fetches the gradients of those windows, and all the inputs that they chose from: four permutes.

XLA: HandleReduceWindow and HandleSelectAndScatter.
"""

from __future__ import annotations

import math

from spmdsim.compiler.partition import halo
from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.halo import Bounds, Offset, Reach
from spmdsim.compiler.partition.ops.local import unconstrained
from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.rules import Results, on_whole_arrays, partition_rule
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.partition.windows.geometry import Window
from spmdsim.compiler.partition.windows.operand import Windows, windowed
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.ops import splat_of
from spmdsim.sharding.tiling import Tiling


@partition_rule("reduce_window")
def reduce_window(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """Each shard pools its own windows. It costs a halo exchange for each input.

    A cumulative sum is a window as long as the array, so its halos never pay and it gathers.
    """
    if not want.is_tiled:
        return on_whole_arrays(ctx, op, args, want)
    inputs, windows = args[: len(op.results)], _windows(op)
    inits = [ctx.replicate(init).value for init in args[len(inputs) :]]
    parts = [part for x, init in zip(inputs, inits) if (part := windowed(ctx, x, windows, want, init))]
    if not parts:
        return on_whole_arrays(ctx, op, args, want)
    first, shape = parts[0], op.result.shape
    attrs = op.attrs.replace(padding=tuple((window.low, window.high) for window in first.windows))
    types = [result.type.with_shape(first.shape) for result in op.results]
    pooled = ctx.emit_op(op.name, [*(part.value for part in parts), *inits], types, attrs, op.regions)
    return [Sharded(first.results_of(ctx, value, want.shard_shape(shape)), shape, want) for value in pooled.results]


@partition_rule("select_and_scatter")
def select_and_scatter(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """Each shard replays every window that overlaps it, and keeps what lands on its own elements.

    It costs two halo exchanges in each cut dimension. XLA knows how to pad only f32 and bf16, and gathers the rest.
    """
    if not want.is_tiled:
        return on_whole_arrays(ctx, op, args, want)
    x, source, init = ctx.reshard(args[0], want), ctx.reshard(args[1], want), ctx.replicate(args[2]).value
    loser = _never_selected(op.regions[0])
    windows, touching, under = _windows(op), {}, {}
    cuts_windows = any(windows[dim] != Window() for dim in want.cut_dims)
    if loser is None or x.dtype not in ("f32", "bf16") or (cuts_windows and not _init_is_harmless(op)):
        return on_whole_arrays(ctx, op, args, want)
    for dim in want.cut_dims:
        touching[dim], under[dim] = _overlap(windows[dim], x.value.shape[dim], want.counts[dim])
    # XLA's compact exchange cannot begin with windows that do not exist.
    compact_dims = {dim for dim, reach in touching.items() if reach.start(0) == 0}
    gradients, inputs = _fetch(ctx, source, touching, init, compact_dims), _fetch(ctx, x, under, loser, compact_dims)
    if gradients is None or inputs is None:
        return on_whole_arrays(ctx, op, args, want)
    if len(compact_dims) < len(touching):
        wrong_numbers.warn(ctx, wrong_numbers.SHIFTED_POOL_GRADIENT)
    padding = tuple((0, 0) if dim in under else pair for dim, pair in enumerate(op.attrs.padding))
    value = ctx.emit(op.name, (inputs, gradients, init), inputs.type, op.attrs.replace(padding=padding), op.regions)
    for dim, reach in under.items():
        size = x.value.shape[dim]
        value = halo.take(ctx, value, want, dim, reach.left_halo(size), size, reach.shards)
    return Sharded(value, x.shape, want)


def _overlap(window: Window, shard_size: int, shards: int) -> tuple[Reach, Reach]:
    """The windows that touch each shard, and the inputs under them.

    Window `k` covers `[stride * k - low, stride * k - low + size)`. A gap before the next counts as part of it.
    """
    stride, size = window.stride, max(window.size, window.stride)
    first = Offset.quotient(shard_size, window.low - size + stride, stride)
    limit = Offset.quotient(shard_size, shard_size + window.low + stride - 1, stride)
    first_input = first.times(stride).plus(0, -window.low)
    input_limit = limit.times(stride).plus(0, size - stride - window.low)
    return Reach(first, limit, shards), Reach(first_input, input_limit, shards)


def _fetch(
    ctx: Context, x: Sharded, reaches: dict[int, Reach], fill: Value | float, compact_dims: set[int]
) -> Value | None:
    """`x` over the reach of each dimension, with `fill` beyond its ends."""
    value, bounds = x.value, []
    for dim, reach in reaches.items():
        extent = x.shape[dim]
        fetched = halo.fetch(ctx, value, x.tiling, dim, reach, extent, may_be_compact=dim in compact_dims)
        if fetched is None:
            return None
        value = fetched
        bounds.append(Bounds.around(dim, reach, extent))
    return halo.mask_outside(ctx, value, x.tiling, bounds, fill)


def _never_selected(select: Block) -> float | None:
    """The padding that loses to every input, if `select` is one plain comparison.

    It can still win against inputs that are `-inf` or NaN, so a window at the array's edge may then send its gradient
    to the padding, here as in XLA. JAX pads such windows itself on CPU, so this affects only a `select_and_scatter`
    with padding of its own.
    """
    test = select.returns[0].op
    if test is None or test.name != "compare" or set(test.operands) != set(select.args):
        return None
    sign = {"GE": -1, "GT": -1, "LE": 1, "LT": 1}.get(test.attrs.comparison_direction)
    if sign is None:
        return None
    return sign * math.inf if test.operands[0] is select.args[0] else -sign * math.inf


def _init_is_harmless(op: Op) -> bool:
    """Whether windows that do not exist may scatter the initial value. They may if it is 0, as JAX's always is."""
    scatter = unconstrained(op.regions[1].returns[0]).op
    if scatter is not None and scatter.name in ("maximum", "minimum"):
        return True
    return scatter is not None and scatter.name == "add" and splat_of(unconstrained(op.operands[2])) == 0


def _windows(op: Op) -> Windows:
    attrs = op.attrs
    ones = (1,) * len(attrs.padding)
    dilations = attrs.get("window_dilations", ones), attrs.get("base_dilations", ones)
    fields = zip(attrs.window_dimensions, attrs.window_strides, attrs.padding, *dilations)
    return tuple(Window(size, stride, low, high, *rest) for size, stride, (low, high), *rest in fields)
