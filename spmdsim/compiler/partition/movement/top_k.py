"""Top-k: the largest of a row are among the largest of its shards.

    top_k(f32[4, 64@x], 3)      each of 8 devices finds its own 3, and all-gathers of [4, 24] bring those together

XLA does that only for the GPU's kernel, and only if no two devices hold the same tile. Otherwise it gathers every
dimension, even a batch. XLA: HandleCustomCallTopK.
"""

from __future__ import annotations

import numpy as np

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.rules import Results, on_whole_arrays, partition_rule
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir import Op
from spmdsim.ir.ops import TOP_K_KERNEL
from spmdsim.sharding.tiling import Tiling


@partition_rule("chlo.top_k")
def top_k(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """Costs an all-gather of each shard's best values and one of their positions, or else a gather of everything."""
    (x,), k = args, op.attrs.k
    tiling = x.tiling
    if TOP_K_KERNEL not in op.attrs or x.rank != 2 or tiling.copies > 1 or k >= x.value.shape[1]:
        return on_whole_arrays(ctx, op, args, want)
    (batch, _), (rows, length) = x.shape, x.value.shape
    types = [result.type.with_shape((rows, k)) for result in op.results]
    values, positions = ctx.emit_op(op.name, [ctx.mask(x, -np.inf).value], types, op.attrs).results
    best = [values, positions]
    if tiling.counts[1] > 1:
        needs_positions = bool(ctx.job.users[op.results[1]])
        if None in ctx.job.users[op.results[1]]:
            wrong_numbers.warn(ctx, wrong_numbers.POSITIONS_LOST)
        parts = (
            [values, ctx.add(positions, ctx.convert(ctx.offset(tiling, 1, length), "i32"))]
            if needs_positions
            else [values]
        )
        with ctx.strategy("merge the best of each shard"):
            candidates = [ctx.all_gather(part, tiling.devices.rows(1), 1) for part in parts]
        best[: len(parts)] = ctx.largest(candidates, k)
    return [Sharded(part, (batch, k), tiling.keep([0])) for part in best]
