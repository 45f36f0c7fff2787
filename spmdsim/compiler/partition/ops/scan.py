"""Scans, which is what `cumsum` and its kin become when JAX lowers them for a GPU.

An associative scan need not gather the dimension that it runs along. For a cumsum over two devices:

    shards      1 2 3 | 4 5 6
    totals          6 | 15        an all-gather of one element from each
    carried in      0 | 6         the scan of the totals, moved on by one
    result      1 3 6 | 10 15 21

XLA: HandleScan and TryPartitionScanAlongScanDimension.
"""

from __future__ import annotations

from collections.abc import Sequence

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.halo import slice_along
from spmdsim.compiler.partition.movement.whole import tiling_with_whole
from spmdsim.compiler.partition.rules import Results, on_whole_arrays, partition_rule
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.builder import replaced
from spmdsim.ir.copier import Copier
from spmdsim.ir.ops import ALL_ELEMENTWISE
from spmdsim.sharding.tiling import Shape, Tiling


@partition_rule("chlo.scan")
def scan(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """Free along a whole dimension. Along a cut one the shards' totals are gathered, or else the tiles move.

    Gathering the totals takes an associative scan, and a dimension that its tiles divide evenly.
    """
    dim, shape = op.attrs.dimension, op.result.shape
    count = sum(arg.rank == len(shape) for arg in args)
    outputs = op.results[:count]
    if not (want.is_tiled and _is_elementwise(op, count) and all(ctx.tiling_of(value) is want for value in outputs)):
        return on_whole_arrays(ctx, op, args, want)
    by_totals = want.counts[dim] > 1 and shape[dim] % want.counts[dim] == 0 and _is_running_total(op, count)
    tiling = want if by_totals else tiling_with_whole(shape, want, (dim,))
    tilings = [tiling] * count + [tiling.drop([dim])] * (len(args) - count)
    local = [ctx.reshard(arg, needed).value for arg, needed in zip(args, tilings)]
    if by_totals:
        with ctx.strategy("gather the totals of shards"):
            values = _across_shards(ctx, op, local[:count], local[count:], tiling)
    else:
        values = list(_scanned(ctx, op, local[:count], local[count:]))
    return [Sharded(value, result.shape, cut) for value, result, cut in zip(values, op.results, tilings)]


def _is_elementwise(op: Op, count: int) -> bool:
    """Whether each input gives an output of its type, by a body that would work on slices of any shape."""
    if not count or [value.type for value in op.operands] != [value.type for value in op.results]:
        return False
    step = replaced(op.result.shape, op.attrs.dimension)
    body = op.regions[0]
    return all(arg.shape == step for arg in body.args) and all(
        inner.name in ALL_ELEMENTWISE or not any(value.shape for value in inner.operands or inner.results)
        for inner in body.ops
    )


def _is_running_total(op: Op, count: int) -> bool:
    returns = list(op.regions[0].returns)
    return bool(op.attrs.get("is_associative")) and returns[:count] == returns[count:]


def _across_shards(ctx: Context, op: Op, inputs: list[Value], inits: list[Value], tiling: Tiling) -> list[Value]:
    dim, count = op.attrs.dimension, len(inputs)
    rows, step = tiling.devices.rows(dim), replaced(inputs[0].shape, dim, 1)
    totals = [ctx.all_gather(ctx.reshape(total, step), rows, dim) for total in _totals(ctx, op, inputs)]
    running = _scanned(ctx, op, totals, inits)
    first, backwards = (tiling.counts[dim] - 1, -1) if op.attrs.get("is_reverse") else (0, 1)
    ordinal = ctx.ordinal(tiling, dim)
    previous = [ctx.sub(ordinal, backwards) if d == dim else 0 for d in range(tiling.rank)]
    is_first = ctx.compare(ordinal, "EQ", first)
    carried = [
        ctx.select(is_first, init, ctx.reshape(ctx.dynamic_slice(so_far, previous, step), init.shape))
        for init, so_far in zip(inits, running)
    ]
    return [*_scanned(ctx, op, inputs, carried)[:count], *running[count:]]


def _totals(ctx: Context, op: Op, inputs: list[Value]) -> Sequence[Value]:
    """What each input's shard comes to. Its first element serves as the initial value, which must count only once."""
    dim, shape = op.attrs.dimension, inputs[0].shape
    first, rest = (shape[dim] - 1, 0) if op.attrs.get("is_reverse") else (0, 1)

    seeds = [ctx.reshape(slice_along(ctx, value, dim, first, first + 1), replaced(shape, dim)) for value in inputs]
    if shape[dim] == 1:
        return seeds
    others = [slice_along(ctx, value, dim, rest, rest + shape[dim] - 1) for value in inputs]
    return _scanned(ctx, op, others, seeds)[len(inputs) :]


def _scanned(ctx: Context, op: Op, inputs: list[Value], inits: Sequence[Value]) -> Sequence[Value]:
    """The scan on these local arrays: its outputs, then its last carries."""
    operands, dim = [*inputs, *inits], op.attrs.dimension
    body = _for_shape(op.regions[0], replaced(inputs[0].shape, dim))
    attrs = op.attrs.replace(scan_dim_size=None)
    return ctx.emit_op(op.name, operands, [value.type for value in operands], attrs, [body]).results


def _for_shape(body: Block, shape: Shape) -> Block:
    """A copy of an elementwise body whose arrays have another shape."""
    copy = Copier().block(body)
    for value in (*copy.args, *(value for op in copy.ops for value in op.results if value.shape)):
        value.type, value.sharding = value.type.with_shape(shape), None
    return copy
