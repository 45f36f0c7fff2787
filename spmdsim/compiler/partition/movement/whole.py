"""Ops that need one dimension whole on each device: `concatenate` and `sort`.

Rather than gather that dimension, its tiles move to another that they divide, and back afterwards:

    sort(f32[16@x, 8], dimension 0)     f32[16, 8@x], sorted there     an all-to-all each way
    sort(f32[16@x], dimension 0)        nowhere to go                  an all-gather

XLA: HandleElementwiseWithDimsToReplicate, HandleConcatenate and HandleSort.
"""

from __future__ import annotations

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.rules import Results, on_whole_arrays, partition_rule
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir import Op
from spmdsim.sharding.devices import memoised
from spmdsim.sharding.tiling import Shape, Tiling


@memoised
def tiling_with_whole(shape: Shape, tiling: Tiling, dims: tuple[int, ...]) -> Tiling:
    """`tiling` with the tiles of each of `dims` moved to the first other dimension that takes them, or else dropped."""
    for dim in dims:
        if tiling.counts[dim] == 1:
            continue
        others = (other for other in range(len(shape)) if other not in dims and shape[dim] > 1)
        home = next((other for other in others if shape[other] % tiling.count((dim, other)) == 0), None)
        tiling = tiling.replicate([dim]) if home is None else tiling.move(dim, home)
    return tiling


def on_whole_dims(ctx: Context, op: Op, args: list[Sharded], want: Tiling, dims: tuple[int, ...]) -> Results:
    """Runs an op that treats all dimensions but `dims` elementwise."""
    if not want.is_tiled:
        return on_whole_arrays(ctx, op, args, want)
    tiling = tiling_with_whole(op.result.shape, want, dims)
    if tiling is want:
        return ctx.per_device_all(op, [ctx.reshard(arg, want) for arg in args], [want] * len(op.results))
    with ctx.strategy("move tiles to another dimension" if tiling.tiles == want.tiles else "gather the dimension"):
        results = ctx.per_device_all(op, [ctx.reshard(arg, tiling) for arg in args], [tiling] * len(op.results))
        return [ctx.reshard(result, want) for result in results]


@partition_rule("concatenate", repeatable=True)
def concatenate(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """Free along a whole dimension. Along a cut one it costs an all-to-all for each operand and one for the result."""
    return on_whole_dims(ctx, op, args, want, (op.attrs.dimension,))


@partition_rule("sort")
def sort(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """As `concatenate`, but everything is gathered if the results are wanted in different tilings.

    A known gap: in a partly manual region, XLA in jax 0.10.2 can move a result that nothing reads back to its tiling.
    We do not.
    """
    if any(ctx.tiling_of(result) is not want for result in op.results[1:]):
        return on_whole_arrays(ctx, op, args, want)
    return on_whole_dims(ctx, op, args, want, (op.attrs.dimension,))
