"""Reductions: each device reduces its shard, and the devices along the reduced dimensions combine their results.

    sum of f32[16@x,8@y] over dimension 0      a local sum, then an all-reduce of f32[2] over x
    argmax of the same                         local argmaxes; all-gathers of values and of indices; their argmax

The result keeps the operand's cuts on the other dimensions. XLA: HandleReduce.
"""

from __future__ import annotations

from collections.abc import Sequence

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.ops.local import CONSTRAINTS, unconstrained
from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.quirks.named_shardings import reshard_like
from spmdsim.compiler.partition.reshard.gather import gather_dims
from spmdsim.compiler.partition.rules import Results, on_whole_arrays, partition_rule
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir import Op, Value
from spmdsim.ir.ops import splat_of
from spmdsim.sharding.tiling import Tiling

_IDENTITIES = {"add": 0, "multiply": 1, "xor": 0}  # Applying `maximum` or `or` to a value twice does no harm.


@partition_rule("reduce", repeatable=True)
def reduce(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """Every input is cut as the first is. Padding is filled with the initial value, which changes nothing."""
    if want.owner is not None or args[0].tiling.owner is not None:
        return on_whole_arrays(ctx, op, args, want)
    count, dims, tiling = len(op.results), op.attrs.dimensions, args[0].tiling
    inits = [ctx.replicate(init) for init in args[count:]]
    fills = [init.value for init in inits]
    if tiling.count(dims) > 1 and (identity := _missing_identity(op)) is not None:
        wrong_numbers.warn(ctx, wrong_numbers.INITIAL_VALUE_REPEATED)
        fills = [ctx.scalar(identity, inits[0].dtype)]
        is_first = ctx.compare(ctx.coordinate(tiling.devices.rows(*dims), 1), "EQ", 0)
        inits = [Sharded(ctx.select(is_first, inits[0].value, fills[0]), (), inits[0].tiling)]
    inputs = [ctx.mask(reshard_like(ctx, x, args[0]), fill, dims) for x, fill in zip(args, fills)]
    results = ctx.per_device_all(op, [*inputs, *inits], [tiling.drop(dims)] * count)
    if tiling.count(dims) > 1:
        totals = _combined(ctx, op, [partial.value for partial in results], inputs[0], fills)
        results = [Sharded(total, partial.shape, partial.tiling) for total, partial in zip(totals, results)]
    return results


def _missing_identity(op: Op) -> int | None:
    """The identity of a sum or product whose initial value may be something else.

    XLA starts from the initial value on every device, and so counts it many times. Here only the first device does.
    """
    steps = [step for step in op.regions[0].ops if step.name not in CONSTRAINTS]
    identity = _IDENTITIES.get(steps[0].name) if len(steps) == len(op.results) == 1 else None
    return None if splat_of(unconstrained(op.operands[-1])) == identity else identity


def _combined(ctx: Context, op: Op, partials: list[Value], x: Sharded, inits: list[Value]) -> Sequence[Value]:
    dims = op.attrs.dimensions
    if len(partials) == 1:
        return [ctx.combine(partials[0], x.tiling, dims, op.regions[0])]
    with ctx.strategy("gather partial results"):
        stacked = [_stacked(ctx, partial, x, dims) for partial in partials]
    return ctx.emit_op("reduce", [*stacked, *inits], [p.type for p in partials], op.attrs, op.regions).results


def _stacked(ctx: Context, partial: Value, x: Sharded, dims: Sequence[int]) -> Value:
    """Every device's partial result, side by side along the reduced dimensions. An all-reduce takes only one array."""
    local = ctx.reshape(partial, (1 if dim in dims else size for dim, size in enumerate(x.value.shape)))
    shape = tuple(x.tiling.counts[dim] if dim in dims else size for dim, size in enumerate(x.shape))
    return gather_dims(ctx, Sharded(local, shape, x.tiling), [dim for dim in x.tiling.cut_dims if dim in dims])
