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
from spmdsim.ir import Op
from spmdsim.ir.copier import Copier
from spmdsim.ir.nodes import Partitioner, PerDevice
from spmdsim.ir.ops import partitioner_of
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
    ops: list[Op] = []
    returned = _WrittenFor(op).splice(body, [arg.value for arg in args], ops)
    results = [Sharded(*each) for each in zip(returned, (r.shape for r in op.results), answer.results)]
    merge_repeated_collectives(ops, results)
    ctx.draft.ops += ops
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


class _WrittenFor(Copier):
    """Copies the function's program, and puts its ops down to the `call`."""

    def __init__(self, call: Op) -> None:
        super().__init__()
        self.call = call

    def op(self, op: Op, into: list[Op]) -> None:
        copy = self.append(op, into)
        copy.loc, copy.origin = op.loc.called_from(self.call.loc), self.call
        copy.why = Reason(WRITTEN_BY_USER) if "channel_handle" in op.attrs else None
        for value in copy.results:
            value.sharding = None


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
