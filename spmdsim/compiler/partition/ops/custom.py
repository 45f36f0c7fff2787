"""`custom_partitioning`: the user's own `partition` function says what each device does.

    partition(mesh, operands, result) -> mesh, lambda x: x - pmean(x.mean(), "x"), P("x"), (P("x"),)

It is told the shardings that propagation chose, and answers with those that it wants and with a program for one
device. The operands are resharded to suit, and the program is written in the call's place, collectives and all.

XLA: CApiCustomCallPartitioner::Partition, in xla/python/custom_partition_callback.cc.
"""

from __future__ import annotations

from collections.abc import Sequence

from spmdsim.compiler.partition.cleanup import merge_repeated_collectives
from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.quirks.named_shardings import reshard_unnamed, unnamed
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.passes import Compilation
from spmdsim.compiler.propagation.factors import REDUCTION, project
from spmdsim.compiler.propagation.reshards import agreed
from spmdsim.compiler.propagation.rules import rule_of
from spmdsim.compiler.simplify.to_hlo import convert_to_hlo
from spmdsim.errors import Error, InputError
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.nodes import Partitioner, PerDevice
from spmdsim.ir.ops import has_plain_regions, mapped, partitioner_of
from spmdsim.records.reason import WRITTEN_BY_USER, Reason
from spmdsim.sharding.axes import Axes
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.placement import tiling_of
from spmdsim.sharding.sharding import Dim, Sharding

_SAVED = (
    "A saved module does not hold this custom_partitioning's partition function, so the plan only follows its "
    "sharding rule, and lacks the function's own collectives. Predict from the function or its Lowered."
)


def custom_partitioning(ctx: Context, op: Op, args: list[Sharded]) -> list[Sharded]:
    """Costs the reshards that the function asks for, and whatever it communicates itself."""
    partitioner = partitioner_of(op, ctx.job.module)
    if partitioner is None:
        ctx.caveat(_SAVED)
        return _by_sharding_rule(ctx, op, args)
    answer = _ask(ctx, op, args, partitioner)
    with ctx.strategy("as its partition function asks"):
        args = [reshard_unnamed(ctx, arg, tiling) for arg, tiling in zip(args, answer.operands)]
    body = convert_to_hlo.run(answer.module, Compilation(ctx.job.options)).main.body
    written = _written_for(op, body, {}, [arg.value for arg in args])
    results = [Sharded(*each) for each in zip(written.returns, (r.shape for r in op.results), answer.results)]
    merge_repeated_collectives(written.ops, results)
    ctx.draft.ops += written.ops
    ctx.draft.captured.update(result.value for result in results)
    return [unnamed(ctx, result.copy()) for result in results]


def _ask(ctx: Context, op: Op, args: Sequence[Sharded], partitioner: Partitioner) -> PerDevice:
    operands = tuple((arg.type, arg.tiling) for arg in args)
    results = tuple((result.type, ctx.tiling_of(result)) for result in op.results)
    try:
        return partitioner.per_device(operands, results)
    except Error:
        raise
    except Exception as error:
        given = " -> ".join(", ".join(map(repr, values)) for values in (op.operands, op.results))
        raise InputError(
            f"The partition function of the custom_partitioning at {op.loc.source} failed for {given}, as it would "
            f"when XLA compiles. Change the shardings or the function. {type(error).__name__}: {str(error)[:1000]}"
        ) from error


def _written_for(call: Op, block: Block, copies: dict[Value, Value], args: Sequence[Value]) -> Block:
    """A copy of a block of the function's program that reads `args`, and whose ops are put down to the `call`."""
    copies.update(zip(block.args, args))
    ops = []
    for op in block.ops:
        regions = op.regions
        if not has_plain_regions(op):
            regions = [_written_for(call, r, copies, [Value(arg.type) for arg in r.args]) for r in regions]
        why = Reason(WRITTEN_BY_USER) if "channel_handle" in op.attrs else None
        types, loc = [result.type for result in op.results], op.loc.called_from(call.loc)
        ops.append(Op(op.name, mapped(op.operands, copies), types, op.attrs, regions, loc, call, why))
        copies.update(zip(op.results, ops[-1].results))
    return Block(args, ops, mapped(block.returns, copies))


def _by_sharding_rule(ctx: Context, op: Op, args: list[Sharded]) -> list[Sharded]:
    """What most partition functions do: cut each factor alike in all tensors, and sum over those that are reduced."""
    rule, values = rule_of(op, ctx.behaviours), (*op.operands, *op.results)
    if rule is None:
        shardings: list[Sharding | None] = [None] * len(values)
    else:
        changes = agreed(op, ctx.behaviours) or [None] * len(values)
        shardings = [new or value.sharding for new, value in zip(changes, values)]
    tilings = [tiling_of(s, value.type.rank, ctx.size, ctx.manual) for s, value in zip(shardings, values)]
    with ctx.strategy("follow its sharding rule"):
        args = [ctx.reshard(arg, tiling) for arg, tiling in zip(args, tilings)]
    results = ctx.per_device_all(op, args, tilings[len(args) :])

    summed: dict[int, tuple[Mesh, Axes]] = {}
    for tensor, sharding in enumerate(shardings[: len(args)]):
        if rule and sharding:
            cuts = project(rule, tensor, sharding).axes.items()
            summed |= {f: (sharding.mesh, axes) for f, axes in cuts if axes and rule.factors[f].kind == REDUCTION}
    for mesh, axes in summed.values():
        parts = tiling_of(Sharding(mesh, (Dim(axes),)), 1, ctx.size, ctx.manual)
        results = [Sharded(ctx.combine(x.value, parts, [0]), x.shape, x.tiling) for x in results]
    return results
