"""Manual regions, such as `shard_map`, where the user has already written the per-device program for some axes.

    shard_map(f, in_specs=P("x"), axis_names={"x"})      on a mesh x=2, y=4

The operand is resharded to `in_specs`. Then the body is a program of its own for each value of x, which the four
devices along y partition as usual. If every axis is manual, that is one device and there is nothing left to do.
Collectives that the user wrote stay as they are.

XLA: the SPMDFullToShardShape and SPMDShardToFullShape custom calls, and SpmdPartitioningVisitor::Preprocess.
"""

from __future__ import annotations

from spmdsim.compiler.partition.cleanup import merge_repeated_collectives
from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.rules import Results, on_whole_arrays, partition_rule
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.partition.walk import partition_call
from spmdsim.ir import Op
from spmdsim.ir.builder import Draft
from spmdsim.ir.ops import manual_mesh
from spmdsim.records.reason import WRITTEN_BY_USER, Reason
from spmdsim.sharding.placement import manual_groups, tiling_of
from spmdsim.sharding.sharding import Sharding
from spmdsim.sharding.tiling import Tiling


@partition_rule("sdy.manual_computation", always=True)
def manual_computation(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """Only the reshards of the operands cost anything. A shard is the same data on both sides of the border."""
    (body,) = op.regions
    inner = _context_inside(ctx, op)

    def tiling(where: Context, sharding: Sharding | None, rank: int) -> Tiling:
        return tiling_of(sharding, rank, where.size, where.manual)

    local = []
    for arg, sharding, parameter in zip(args, op.attrs.in_shardings, body.args):
        arg = ctx.reshard(arg, tiling(ctx, sharding, arg.rank))
        local.append(arg.seen_as(parameter.shape, tiling(inner, sharding, arg.rank)))
    outs = [tiling(inner, result.sharding, result.type.rank) for result in op.results]
    results = partition_call(ctx, inner, body, local, outs)
    merge_repeated_collectives(inner.draft.ops, results)
    return [x.seen_as(result.shape, ctx.tiling_of(result)) for x, result in zip(results, op.results)]


def _context_inside(ctx: Context, op: Op) -> Context:
    """The context of the devices that agree on every axis that is manual in the body."""
    mesh = manual_mesh(op, ctx.job.module)
    if mesh is None:
        return ctx.aside()
    manual = tuple(sorted({*ctx.manual, *op.attrs.manual_axes}))
    return Context(ctx.job, Draft(op), manual_groups(mesh, manual), ctx.hooks, manual)


@partition_rule("all_reduce", "collective_permute", always=True)
def elementwise_collective(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """The user's `psum` or `ppermute` runs along manual axes, so it can work on shards that other axes cut."""
    tilings = [ctx.tiling_of(result) for result in op.results]
    results = ctx.per_device_all(op, map(ctx.reshard, args, tilings), tilings)
    _credit_the_user(ctx, op)
    return results


@partition_rule("all_gather", "reduce_scatter", "all_to_all", "collective_broadcast", "send", "recv", always=True)
def other_collective(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Results:
    """XLA has no rule for these, so the axes that are not manual are gathered first."""
    results = on_whole_arrays(ctx, op, args, want)
    _credit_the_user(ctx, op)
    return results


def _credit_the_user(ctx: Context, op: Op) -> None:
    ctx.draft.ops[-1].why = op.why or Reason(WRITTEN_BY_USER)
